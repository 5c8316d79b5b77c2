"""The real MONAI Label server over HTTP, with the requests that 3D Slicer's plug-in sends."""

import contextlib
import importlib.metadata
import importlib.util
import io
import json
import os
import shutil
import sys

import highdicom
import nibabel as nib
import numpy as np
import psutil
import pytest
import requests
import SimpleITK as sitk
from scipy import ndimage
from servers import free_port, running, wait_until
from support import dice, reoriented, save_nifti, unavailable, write_annotated, write_study

import slicewise as api
from slicewise.store.bundle import Bundle
from slicewise_data.core.files import content_digest, read_json, write_json
from slicewise_data.core.structures import Structures
from slicewise_data.datasets import phantom

SLICER = {"result_extension": ".nrrd", "result_dtype": "uint8", "result_compress": False}
ORIENTATIONS = [
    ((0, 1, 2), (False,) * 3),
    ((2, 0, 1), (True, False, False)),
    ((1, 0, 2), (False, True, True)),
    ((0, 2, 1), (True,) * 3),
]


@pytest.fixture(autouse=True)
def installed():
    if not importlib.util.find_spec("monailabel"):
        unavailable("MONAI Label is not installed; run python -m slicewise.label.install")


@pytest.fixture
def studies(tmp_path):
    for seed, orientation in enumerate(ORIENTATIONS):
        image = phantom.abdomen(seed)[0]
        save_nifti(*reoriented(image.voxels[0], image.affine, *orientation), tmp_path / f"studies/scan_{seed}.nii.gz")
    return tmp_path / "studies"


class Client:
    def __init__(self, port, folder, process):
        self.url, self.folder, self.process = f"http://127.0.0.1:{port}", folder, process

    def info(self):
        return requests.get(f"{self.url}/info/").json()

    def infer(self, model, image):
        """The mask as Slicer would load it: read by ITK, as a nibabel image."""
        reply = requests.post(
            f"{self.url}/infer/{model}", params={"image": image, "output": "image"}, data={"params": json.dumps(SLICER)}
        )
        assert reply.ok, reply.text
        (self.folder / "mask.nrrd").write_bytes(reply.content)
        sitk.WriteImage(sitk.ReadImage(self.folder / "mask.nrrd"), self.folder / "mask.nii")
        return nib.load(self.folder / "mask.nii", mmap=False)

    def save(self, image, labels, order=(1, 2, 3, 4)):
        """Slicer numbers the segments by their place in its list."""
        numbered = np.array([0, *(order.index(value) + 1 for value in sorted(order))], np.uint8)[labels.voxels]
        listed = [{"name": labels.names[value], "idx": place} for place, value in enumerate(order, start=1)]
        with save_nifti(numbered, labels.affine, self.folder / "tmp1a2b.nii.gz").open("rb") as file:
            options = {
                "params": {"image": image},
                "data": {"params": json.dumps({"label_info": listed})},
                "files": {"label": file},
            }
            return requests.put(f"{self.url}/datastore/label", **options)

    def train(self, model, **config):
        """Waits for the run, and returns its record and the progress seen on the way."""
        requests.post(f"{self.url}/train/{model}", json=config).raise_for_status()
        seen = []

        def ended():
            seen.append(self.info()["train_stats"][model])
            record = requests.get(f"{self.url}/train/").json()
            return record["status"] not in ("SUBMITTED", "RUNNING") and record

        return wait_until(ended, 400, pause=1), [stats for stats in seen if stats]

    def next_sample(self):
        return requests.post(f"{self.url}/activelearning/uncertainty", json={"client_id": "user"}).json()


@contextlib.contextmanager
def server(command, folder, **options):
    port = free_port()
    with running([sys.executable, *command, "--port", port], folder / "server.log", cwd=folder, **options) as process:
        client = Client(port, folder, process)
        wait_until(lambda: process.poll() is not None or client.info(), pause=0.5)
        yield client


def served_and_expected_masks(client, name, model, studies):
    for path in sorted(studies.glob("scan_*")):
        mask, expected = client.infer(name, path.name.removesuffix(".nii.gz")), api.load(model).segment(path)
        assert np.allclose(mask.affine, expected.affine, atol=1e-3)
        yield np.asarray(mask.dataobj), expected.voxels


def with_a_small_spleen(seed):
    """A first label, whose correction gives a second training something to gain."""
    labels = phantom.abdomen(seed)[1]
    spleen = labels["spleen"]
    return labels.moved(lambda layer: np.where(spleen & ~ndimage.binary_erosion(spleen), 0, layer), labels.affine)


def test_whole_loop_from_nothing(studies, tmp_path):
    names = list(phantom.LABELS.values())
    template = shutil.copytree(Bundle.find("s_mlp").root, tmp_path / "templates/s_mlp")
    config = read_json(template / "configs/train.json")
    write_json(template / "configs/train.json", config | {"settings": {"epoch_steps": 60, "batch_size": 4}})
    with server(
        ["-m", "slicewise", "label", template, "--studies", studies, "--labels", ",".join(names)], tmp_path
    ) as client:
        assert {link.laddr.ip for link in psutil.Process(client.process.pid).net_connections()} == {"127.0.0.1"}
        for headers in ({"Origin": "http://example.org"}, {"Host": "example.org"}):
            reply = requests.get(f"{client.url}/info/", headers=headers)
            assert reply.status_code == 403 and "access-control-allow-origin" not in reply.headers
        assert (client.info()["labels"], client.info()["models"]) == (names, {}) and client.next_sample()["id"]

        misplaced = phantom.abdomen(0)[1]
        misplaced.affine = misplaced.affine + 900 * np.eye(4, k=3)
        assert "does not overlap" in client.save("scan_0", misplaced).json()["detail"]
        client.save("scan_0", with_a_small_spleen(0)).raise_for_status()
        client.save("scan_1", with_a_small_spleen(1), order=(4, 3, 1, 2)).raise_for_status()
        record, progress = client.train("s_mlp", max_epochs=1)
        assert record["status"] == "DONE", "\n".join(record["details"])
        assert (
            any(0 < stats["epoch"] < stats["total_epochs"] for stats in progress) and progress[-1]["best_metric"] > 0.5
        )

        info = client.info()["models"]["s_mlp"]
        assert info["dimension"] == 3 and list(info["labels"]) == list(info["label_colors"]) == names
        model = tmp_path / "slicewise_label/s_mlp"
        assert all(np.array_equal(*pair) for pair in served_and_expected_masks(client, "s_mlp", model, studies))
        mask, truth = np.asarray(client.infer("s_mlp", "scan_0").dataobj), phantom.abdomen(0)[1].voxels
        assert dice(mask == 1, truth == 1) > 0.8
        first, second = client.next_sample(), client.next_sample()
        assert {first["id"], second["id"]} == {"scan_2", "scan_3"} and 0 < first["confidence"] <= second["confidence"]

        before = content_digest(model / "models/model.pt")
        for seed in (0, 1):
            client.save(f"scan_{seed}", phantom.abdomen(seed)[1]).raise_for_status()
        assert client.train("s_mlp", max_epochs=1)[0]["status"] == "DONE"
        assert content_digest(tmp_path / "slicewise_label/s_mlp.work/previous/models/model.pt") == before
        retrained = np.asarray(client.infer("s_mlp", "scan_0").dataobj)
        assert not np.array_equal(retrained, mask)
        assert np.array_equal(retrained, api.load(model).segment(studies / "scan_0.nii.gz").voxels)


def test_stock_app_infers_and_trains_but_keeps_the_better_model(model, studies, tmp_path):
    (main,) = (file for file in importlib.metadata.files("monailabel") if str(file).endswith("monaibundle/main.py"))
    app = shutil.copytree(main.locate().parent, tmp_path / "app")
    bundle = shutil.copytree(model, app / "model" / "organs")
    config = json.loads((bundle / "configs/train.json").read_text())
    config["settings"] = {"epoch_steps": 5, "batch_size": 2, "learning_rate": 0.2}
    (bundle / "configs/train.json").write_text(json.dumps(config))
    command = ["-m", "monailabel.main", "start_server", "--app", app, "--studies", studies, "--host", "127.0.0.1"]
    command += ["--conf", "models", "organs", "--conf", "zoo_source", "ngc"]
    with server(command, tmp_path, env=os.environ | {"PYTHONPATH": str(app), "HOME": str(tmp_path)}) as client:
        for mask, expected in served_and_expected_masks(client, "organs", model, studies):
            assert all(dice(mask == value, expected == value) > 0.99 for value in phantom.LABELS)
        for seed in (0, 1):
            client.save(f"scan_{seed}", phantom.abdomen(seed)[1]).raise_for_status()
        record, _ = client.train("organs", max_epochs=1, tracking="None")
        assert record["status"] == "DONE", record["details"]
    assert "Kept the current model" in "".join(record["details"])
    assert content_digest(bundle / "models/model.pt") == content_digest(model / "models/model.pt")


def test_dicom_export_as_the_study_store_brings_its_labels(model, tmp_path):
    own, export = shutil.copytree(model, tmp_path / "organs"), tmp_path / "export"
    brief = {"epoch_steps": 2, "batch_size": 2}
    write_json(own / "configs/train.json", read_json(own / "configs/train.json") | {"settings": brief})
    for seed in (0, 1):
        write_annotated(export / str(seed), *phantom.abdomen(seed), seed)
    uid, files = write_study(export / "new", 2), set(export.rglob("*"))
    with server(["-m", "slicewise", "label", own, "--studies", export], tmp_path) as client:
        assert [client.info()["datastore"][key] for key in ("total", "completed")] == [3, 2]
        assert client.next_sample()["id"] == uid
        labels = phantom.abdomen(2)[1]
        assert dice(np.asarray(client.infer("organs", uid).dataobj) == 1, labels.voxels == 1) > 0.85
        client.save(uid, labels).raise_for_status()
        record, _ = client.train("organs", max_epochs=1)
    assert record["status"] == "DONE" and "Training on 2 cases, validating on 1" in "".join(record["details"])
    assert [image for image, held in read_json(tmp_path / "organs.work/held_out.json").items() if held] == [uid]
    assert set(export.rglob("*")) == files and "Training on 2 cases" in (tmp_path / "server.log").read_text()


def test_pacs_as_the_study_store(model, orthanc, tmp_path):
    own = shutil.copytree(model, tmp_path / "organs")
    with server(["-m", "slicewise", "label", own, "--studies", orthanc.url, "--store"], tmp_path) as client:
        assert client.info()["datastore"]["total"] == 3
        image = client.next_sample()["id"]
        (tmp_path / "scan.nii.gz").write_bytes(
            requests.get(f"{client.url}/datastore/image", params={"image": image}).content
        )
        scan = nib.load(tmp_path / "scan.nii.gz")
        (seed,) = (seed for seed in (30, 31, 32) if np.array_equal(phantom.abdomen(seed)[0].voxels[0], scan.dataobj))
        labels = phantom.abdomen(seed)[1]
        assert dice(np.asarray(client.infer("organs", image).dataobj) == 1, labels.voxels == 1) > 0.85
        # Slicer flattens a margin into a ring. The model does not know it, so it is questioned once.
        margin = ndimage.binary_dilation(labels["spleen"], iterations=2) & np.isin(labels.voxels, (0, 2))
        flat = np.where(margin & (labels.voxels == 0), 5, labels.voxels)
        drawn = Structures(flat, labels.affine, labels.names | {5: "spleen PRV"})
        replies = [client.save(image, drawn, order=(1, 2, 3, 4, 5)) for _ in range(4)]
        assert [reply.status_code for reply in replies] == [400, 200] * 2 and "spleen PRV" in replies[0].text
        assert client.info()["datastore"]["completed"] == 1
    assert orthanc.modalities_by_patient()[f"P00{seed}"] == ["CT", "SEG"]
    (stored,) = (series for series in orthanc.get("series?expand") if series["MainDicomTags"]["Modality"] == "SEG")
    reply = requests.get(f"{orthanc.root}/instances/{stored['Instances'][0]}/file", auth=orthanc.credentials)
    seg = highdicom.seg.segread(io.BytesIO(reply.content))
    sizes = seg.get_volume().array.sum(axis=(0, 1, 2))
    sizes = {segment.SegmentLabel: size for segment, size in zip(seg.SegmentSequence, sizes, strict=True)}
    assert (sizes["spleen PRV"], sizes["spleen"]) == (margin.sum(), labels["spleen"].sum())
    logs = (tmp_path / "slicewise_label/app/logs/app.log", tmp_path / "server.log")
    assert not any("s3cret" in log.read_text() for log in logs)
