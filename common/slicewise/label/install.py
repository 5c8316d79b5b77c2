"""`python -m slicewise.label.install`: adds MONAI Label to this environment and changes nothing that is in it.

A plain install would downgrade numpy, bring SAM 2, which downloads weights, and then fail under pydicom 3.
"""

import subprocess
import sys
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import pydicom

_WITHOUT_THEIR_REQUIREMENTS = ("monailabel==0.8.5", "pydicom-seg==0.4.1")
# What those two really import. setuptools provides distutils from Python 3.12 on.
_REQUIREMENTS = (
    *("bcrypt", "cachetools", "einops", "expiring-dict", "expiringdict", "fastapi", "girder-client", "google-auth"),
    *("httpx", "itk", "jsonschema", "passlib", "pydantic-settings", "pyjwt", "pynetdicom", "pynrrd", "python-dotenv"),
    *("python-multipart", "pyyaml", "requests-toolbelt", "schedule", "scikit-image", "scikit-learn", "setuptools"),
    *("shapely", "timeloop", "uvicorn", "watchdog"),
)


def install() -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet"]
    with TemporaryDirectory() as folder:
        pins = Path(folder) / "installed.txt"
        pins.write_text(
            "".join(f"{found.name}=={metadata.version(found.name)}\n" for found in metadata.distributions())
        )
        for arguments in (["--constraint", str(pins), *_REQUIREMENTS], ["--no-deps", *_WITHOUT_THEIR_REQUIREMENTS]):
            if subprocess.run([*pip, *arguments]).returncode:
                sys.exit("error: pip could not install MONAI Label")
    # pydicom-seg imports this module, which pydicom 3 merged into another. As a file it serves the stock apps too.
    Path(pydicom.__file__).with_name("_storage_sopclass_uids.py").write_text("from pydicom.uid import *\n")
    print("MONAI Label is installed. Start it with: slicewise label MODEL --studies FOLDER")


if __name__ == "__main__":
    install()
