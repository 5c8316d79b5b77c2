import json
import subprocess
import sys
import time

import numpy as np
import pydicom
from dicomweb_client import DICOMwebClient
from servers import Orthanc, wait_until
from support import rows, slicewise, voxels, write_study

from slicewise_data.dicom import pacs, searches


def segment(model, orthanc, out, *options):
    return slicewise("segment", model, orthanc.url, "--output_dir", out, *options)


def test_results_are_stored_once_under_the_right_study(model, orthanc, export, tmp_path):
    segment(model, orthanc, tmp_path / "a").succeeded()
    assert all(found == ["CT"] for found in orthanc.modalities_by_patient().values())
    assert segment(model, orthanc, tmp_path / "a", "--store", "seg,rtstruct").succeeded().out.count("done before") == 3
    stores = orthanc.get("changes?last")["Last"]
    for folder in ("a", "b"):
        segment(model, orthanc, tmp_path / folder, "--store", "seg,rtstruct").succeeded()
    assert orthanc.modalities_by_patient() == {f"P00{seed}": ["CT", "RTSTRUCT", "SEG"] for seed in (30, 31, 32)}
    assert len(orthanc.get("studies")) == 3 and orthanc.get("changes?last")["Last"] == stores
    slicewise("segment", model, export, "--output_dir", tmp_path / "disk").succeeded()
    for mask in (tmp_path / "disk").glob("*/mask.nii.gz"):
        assert np.array_equal(voxels(mask), voxels(tmp_path / "b" / mask.parent.name / mask.name))
    assert not list((tmp_path / "b").glob(".*/download*"))


def test_queries_page_and_filter(model, orthanc, tmp_path, monkeypatch):
    monkeypatch.setattr(searches, "_PAGE", 2)
    late = write_study(tmp_path / "more/late", 33, (72, 72, 8), StudyDate="20240305", SeriesDescription="Late & Venous")
    write_study(tmp_path / "more/mr", 34, (16, 16, 3), Modality="MR", StudyDate="20240306")
    orthanc.upload(tmp_path / "more")
    assert len(pacs.Pacs(orthanc.url).series()) == 5
    study = pydicom.dcmread(tmp_path / "more/late/0000.dcm").StudyInstanceUID
    for options in (
        ("--study_uid", study),
        ("--series_description", "& venous"),
        ("--study_date", "20240101-20241231"),
    ):
        out = tmp_path / options[0]
        segment(model, orthanc, out, *options, "--min_confidence", 0).succeeded()
        assert [row["input"] for row in rows(out) if row["status"] != "skipped"] == [late]
    assert len(rows(out)) == 2


def test_a_search_that_orthanc_caps_in_silence_is_completed(tmp_path, monkeypatch):
    uids = {write_study(tmp_path / "in" / str(seed), seed, (8, 8, 4)) for seed in range(7, 14)}
    with Orthanc(tmp_path / "orthanc") as server:
        settings = server.folder / "orthanc.json"
        limits = {"LimitFindResults": 3, "LimitFindInstances": 2}
        settings.write_text(json.dumps(json.loads(settings.read_text()) | limits))
        server.start().upload(tmp_path / "in")
        for name, value in zip(("USER", "PASSWORD"), server.credentials, strict=True):
            monkeypatch.setenv(f"SLICEWISE_DICOMWEB_{name}", value)
        client = pacs.Pacs(server.url)
        found = client.series()
        assert len(server.get("dicom-web/series")) < 7 and {info.uid for info in found} == uids
        assert len(client.instance_uids(found[0])) < client.instance_count(found[0]) == 4


def test_batch_finishes_when_the_server_restarts_midway(model, orthanc, tmp_path):
    command = [
        sys.executable,
        "-m",
        "slicewise",
        "segment",
        model,
        orthanc.url,
        "--output_dir",
        tmp_path / "out",
        "--store",
        "seg",
    ]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    wait_until(lambda: list(tmp_path.glob("out/*/mask.nii.gz")), pause=0.005)
    orthanc.close()
    time.sleep(1)
    assert process.poll() is None
    orthanc.start()
    printed = process.communicate(timeout=200)[0]
    assert process.returncode == 0, printed
    assert list(orthanc.modalities_by_patient().values()) == [["CT", "SEG"]] * 3


def test_partly_failed_store_is_reported(model, orthanc, tmp_path, monkeypatch):
    real = DICOMwebClient.store_instances

    def to_another_study(client, datasets):
        return real(client, datasets, "1.2.3" if datasets[0].Modality == "RTSTRUCT" else None)

    monkeypatch.setattr(DICOMwebClient, "store_instances", to_another_study)
    segment(model, orthanc, tmp_path / "out", "--store", "seg,rtstruct").refused("3 failed", status=1)
    for row in rows(tmp_path / "out"):
        assert "rejected rtstruct.dcm, with reason 0x" in row["reason"] and row["on_server"] == "seg"


def test_credentials_reach_no_output(model, orthanc, tmp_path, monkeypatch):
    result = segment(model, orthanc, tmp_path / "out").succeeded()
    written = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert b"s3cret" not in written + (result.out + result.err).encode()
    monkeypatch.setenv("SLICEWISE_DICOMWEB_PASSWORD", "s3cret-but-wrong")
    assert "s3cret" not in segment(model, orthanc, tmp_path / "out").refused("401", status=1).err
    in_url = slicewise("segment", model, orthanc.url.replace("//", "//a:s3cret@"), "--output_dir", tmp_path / "out")
    assert "s3cret" not in in_url.refused("out of the URL").err
