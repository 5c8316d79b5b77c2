"""`python -m slicewise.label.install`: adds MONAI Label to this environment and changes nothing that is in it.

A plain install would downgrade numpy, bring SAM 2, which downloads weights, and then fail under pydicom 3.
"""

import importlib
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from slicewise_data.core.files import write_text

_WITHOUT_THEIR_REQUIREMENTS = ("monailabel==0.8.5", "pydicom-seg==0.4.1")
_GONE_MODULE = "pydicom._storage_sopclass_uids"
# What those two really import. setuptools provides distutils.
_REQUIREMENTS = (
    *("bcrypt", "cachetools", "einops", "expiring-dict", "expiringdict", "fastapi", "girder-client", "google-auth"),
    *("httpx", "itk", "jsonschema", "passlib", "pydantic-settings", "pyjwt", "pynetdicom", "pynrrd", "python-dotenv"),
    *("python-multipart", "pyyaml", "requests-toolbelt", "schedule", "scikit-image", "scikit-learn", "setuptools"),
    *("shapely", "timeloop", "uvicorn", "watchdog"),
)


def install() -> None:
    """Install MONAI Label and what it imports, keeping every installed package at its version."""
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
    with TemporaryDirectory() as folder:
        pins = Path(folder) / "installed.txt"
        names = sorted({found.name for found in metadata.distributions()})
        write_text(pins, "".join(f"{name}=={metadata.version(name)}\n" for name in names))
        for arguments in (["--constraints", str(pins), *_REQUIREMENTS], ["--no-deps", *_WITHOUT_THEIR_REQUIREMENTS]):
            if subprocess.run([*uv, *arguments]).returncode:
                sys.exit("error: uv could not install MONAI Label")
    _adapt_pydicom_seg()
    print("MONAI Label is installed. Start it with: slicewise label MODEL --studies FOLDER")


def _adapt_pydicom_seg() -> None:
    """pydicom-seg imports a module that pydicom 3 merged into another. Mending our copy serves the stock apps too."""
    importlib.invalidate_caches()
    for file in metadata.files("pydicom-seg") or ():
        source = file.read_text() if file.suffix == ".py" else ""
        if _GONE_MODULE in source:
            # Replaced, not edited in place: the file may be a hard link into uv's cache.
            write_text(Path(str(file.locate())), source.replace(_GONE_MODULE, "pydicom.uid"))


if __name__ == "__main__":
    install()
