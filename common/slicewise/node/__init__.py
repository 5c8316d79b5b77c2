"""The DICOM node: it receives series by C-STORE, segments them, and sends the results on."""
