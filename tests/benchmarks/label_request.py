"""A warm MONAI Label request beside the Python API, for one scan.

python label_request.py MODEL SCAN.nii.gz
"""

import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import requests

import slicewise

PORT = 8765


def main(model, scan, scratch):
    (scratch / "studies").mkdir()
    shutil.copyfile(scan, scratch / "studies/scan.nii.gz")
    command = [sys.executable, "-m", "slicewise", "label", model, "--studies", "studies", "--port", str(PORT)]
    url = f"http://127.0.0.1:{PORT}/infer/{model.name}?image=scan&output=image"

    def request():
        requests.post(url, data={"params": json.dumps({"result_extension": ".nrrd"})}).raise_for_status()

    loaded = slicewise.load(model)
    server = subprocess.Popen(command, cwd=scratch, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        for _ in range(60):
            with contextlib.suppress(requests.ConnectionError):
                request()
                break
            time.sleep(1)
        calls = (request, lambda: loaded.segment(scan))
        served, direct = (statistics.median(timeit.repeat(call, number=1, repeat=3)) for call in calls)
    finally:
        server.kill()
    print(f"request {served:.2f} s, Python API {direct:.2f} s: {served / direct:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]), Path(folder))
