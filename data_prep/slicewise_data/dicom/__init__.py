"""DICOM on pydicom. Volumes are assembled here because each ready-made reader misplaces some ordinary series."""
