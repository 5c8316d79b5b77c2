"""`slicewise segment` over an export: what it writes, and that it can be stopped and run again."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import browser
import numpy as np
import pytest
from support import dice, edit, rows, save_nifti, slicewise, voxels, write_study

from slicewise_data.core.files import exclusive
from slicewise_data.datasets import phantom


@pytest.fixture
def source(export, tmp_path):
    return shutil.copytree(export, tmp_path / "in")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def segment(model, source, out, *options):
    return slicewise("segment", model, source, "--output_dir", out, *options)


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_masks_and_measurements_are_right_and_inputs_untouched(model, tmp_path, out):
    uid, (image, labels) = write_study(tmp_path / "in", 40), phantom.abdomen(40)
    before = listing(tmp_path / "in")
    segment(model, tmp_path / "in", out).succeeded()
    assert listing(tmp_path / "in") == before
    assert sorted(path.name for path in (out / uid).iterdir()) == ["mask.nii.gz", "rtstruct.dcm", "seg.dcm"]
    mask, (row,) = voxels(out / uid / "mask.nii.gz"), rows(out)
    for value, name in labels.names.items():
        assert dice(mask == value, labels.voxels == value) > 0.75
        assert float(row[f"{name}_volume_ml"]) == pytest.approx(
            (mask == value).sum() * image.spacing.prod() / 1000, rel=1e-4
        )
        assert float(row[f"{name}_mean_intensity"]) == pytest.approx(image.voxels[0][mask == value].mean(), rel=1e-4)


def test_bad_and_foreign_studies_do_not_stop_the_rest(model, source, out):
    (source / "study_31/0007.dcm").write_bytes((source / "study_31/0007.dcm").read_bytes()[:-99])
    write_study(source / "mr", 5, (16, 16, 4), Modality="MR")
    (source / "broken.nii.gz").write_bytes(b"\x1f\x8b no")
    segment(model, source, out).refused("2 done, 1 skipped, 2 failed", status=1)
    assert [row["reason"] for row in rows(out) if row["status"] == "skipped"] == ["it is MR, but the model is for CT"]
    assert browser.viewable(out / "report.html") == 2


@pytest.mark.filterwarnings("ignore")
def test_tags_stay_text_and_names_stay_out(model, tmp_path, out):
    tags = {"PatientName": "Müller^Erika", "PatientBirthDate": "19640812", "SpecificCharacterSet": "ISO_IR 100"}
    description = "=1+1 <script>x</script> MÜLLER 12.08.1964"
    write_study(
        tmp_path / "in" / "Müller_Erika", 40, SeriesInstanceUID="../../up", SeriesDescription=description, **tags
    )
    segment(model, tmp_path / "in", out).succeeded()
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out"} and not (tmp_path.parent / "up").exists()
    assert rows(out)[0]["description"].startswith("'=1+1")
    page = (out / "report.html").read_text()
    assert "<script>" not in page and "<script>" in browser.listing(out / "report.html")["lines"][0]["title"]
    for text in (page, (out / "results.csv").read_text()):
        assert not any(word in text.lower() for word in ("müller", "erika", "1964"))
    import pydicom

    assert {str(pydicom.dcmread(path).PatientName) for path in out.glob("*/*.dcm")} == {"Müller^Erika"}


def test_only_what_changed_is_redone(model, source, out, tmp_path):
    def redone(bundle=model, *options):
        return segment(bundle, source, out, *options).succeeded().out.count("] done:")

    assert (redone(), redone()) == (3, 0)
    edit(source / "study_30", lambda dataset, _: setattr(dataset, "RescaleIntercept", 1))
    assert redone() == 1
    next(out.glob("*/seg.dcm")).unlink()
    assert redone() == 1
    other = shutil.copytree(model, tmp_path / "moved")
    assert redone(other) == 0
    plan = json.loads((other / "configs/plan.json").read_text())
    (other / "configs/plan.json").write_text(json.dumps(plan | {"closing": [1, 2, 3]}))
    assert redone(other, "--formats", "nifti") == 3
    assert not list(out.glob("*/*.dcm"))


def test_files_that_the_user_made_or_edited_are_never_lost(model, dataset, tmp_path, out):
    labels = shutil.copytree(dataset / "labelsTs", tmp_path / "labels")
    before = listing(labels)
    assert segment(model, dataset / "imagesTs", labels).status == 1
    assert before.items() <= listing(labels).items()
    segment(model, labels, labels).refused("input folder itself")
    assert segment(model, labels / "unseen_20.nii.gz", labels).status == 1
    assert listing(labels)[labels / "unseen_20.nii.gz"] == before[labels / "unseen_20.nii.gz"]

    segment(model, dataset / "imagesTs", out).succeeded()
    (out / "unseen_20.nii.gz").write_bytes(b"corrected")
    segment(model, dataset / "imagesTs", out).succeeded()
    assert [path.read_bytes() for path in out.glob("edited-*")] == [b"corrected"]


def test_two_inputs_never_share_an_output_and_results_are_not_inputs(model, tmp_path):
    image = phantom.abdomen(41)[0]
    for name in ("a/x.nii.gz", "a/x.nii", "a/X.NII.GZ", "b/x.nii.gz"):
        save_nifti(image.voxels[0], image.affine, tmp_path / name.lower().replace("x", "y")).rename(tmp_path / name)
    for folder in ("first", "second"):
        segment(model, tmp_path, tmp_path / folder).succeeded()
        outputs = {row["input"]: row["output"] for row in rows(tmp_path / folder)}
        assert len({name.lower() for name in outputs.values()}) == len(outputs) == 4
        assert outputs["a/x.nii.gz"] == "a/x.nii.gz"


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_is_finished_by_the_same_command(model, source, out, tmp_path, stop):
    for seed in range(50, 56):
        write_study(source / str(seed), seed)
    segment(model, source, tmp_path / "calm").succeeded()
    command = [sys.executable, "-m", "slicewise", "segment", model, source, "--output_dir", out]
    process = subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while len(list(out.glob("*/mask.nii.gz"))) < 3 and process.poll() is None:
        time.sleep(0.005)
    process.send_signal(stop)
    assert "Traceback" not in process.communicate()[1] and process.returncode != 0
    assert 2 <= segment(model, source, out).succeeded().out.count("done before") < 9
    assert rows(out) == rows(tmp_path / "calm") and not list(out.rglob(".partial*"))
    for mask in (tmp_path / "calm").glob("*/mask.nii.gz"):
        assert np.array_equal(voxels(mask), voxels(out / mask.parent.name / mask.name))


def test_full_disk_stops_cleanly_and_is_recovered_from(model, source, out, monkeypatch):
    calls, real = iter(range(1000)), os.fsync

    def filling(descriptor):
        if next(calls) > 7:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        segment(model, source, out).refused("disk is full", status=1)
    assert segment(model, source, out).succeeded().out.count("done before") == 1


def test_second_run_in_one_folder_is_refused(model, export, out):
    (out / ".slicewise-segment").mkdir(parents=True)
    with exclusive(out / ".slicewise-segment"):
        segment(model, export, out).refused("another slicewise run")
