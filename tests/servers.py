"""Real servers on loopback."""

import contextlib
import json
import socket
import subprocess
import time

import psutil
import requests
from support import tool


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=120, pause=0.1):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(requests.ConnectionError):
            if outcome := condition():
                return outcome
        time.sleep(pause)
    raise TimeoutError


@contextlib.contextmanager
def running(command, log, **options):
    with log.open("a") as file:
        process = subprocess.Popen([str(part) for part in command], stdout=file, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()
        print(log.read_text()[-3000:])


class Orthanc(contextlib.ExitStack):
    credentials = ("reader", "s3cret-word")

    def __init__(self, folder):
        super().__init__()
        self.folder, port = folder, free_port()
        self.root = f"http://127.0.0.1:{port}"
        self.url = f"{self.root}/dicom-web"
        folder.mkdir(exist_ok=True)
        settings = {
            "HttpPort": port,
            "RemoteAccessAllowed": False,
            "DicomServerEnabled": False,
            "AuthenticationEnabled": True,
            "RegisteredUsers": dict([self.credentials]),
            "StorageDirectory": str(folder / "storage"),
            "IndexDirectory": str(folder / "storage"),
            "OverwriteInstances": True,
            "Plugins": ["/usr/share/orthanc/plugins/libOrthancDicomWeb.so"],
            "DicomWeb": {"Enable": True},
        }
        (folder / "orthanc.json").write_text(json.dumps(settings))

    def start(self):
        self.enter_context(running([tool("Orthanc"), self.folder / "orthanc.json"], self.folder / "log"))
        wait_until(lambda: self.get("system"))
        return self

    def get(self, path):
        return requests.get(f"{self.root}/{path}", auth=self.credentials).json()

    def upload(self, folder):
        for path in folder.rglob("*.dcm"):
            requests.post(f"{self.root}/instances", data=path.read_bytes(), auth=self.credentials).raise_for_status()

    def modalities_by_patient(self):
        found = {}
        for series in self.get("series?expand"):
            patient = self.get(f"studies/{series['ParentStudy']}")["PatientMainDicomTags"]["PatientID"]
            modality = series["MainDicomTags"]["Modality"]
            found.setdefault(patient, []).extend(
                [modality] * (1 if modality in ("CT", "MR") else len(series["Instances"]))
            )
        return {patient: sorted(modalities) for patient, modalities in found.items()}
