"""DICOM on pydicom. Volumes are assembled here because each ready-made reader misplaces some ordinary series."""

import logging
import warnings

# Real archives break the standard in harmless ways, and these messages may quote a patient's details.
warnings.filterwarnings("ignore", module=r"(pydicom|highdicom)\b")
logging.getLogger("pydicom").setLevel(logging.CRITICAL)
