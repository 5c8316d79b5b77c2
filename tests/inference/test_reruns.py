"""What later runs do to the results of earlier ones, and what a row says when something goes wrong."""

import errno
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from browser import listing, viewable
from stand_ins import replace_network
from support import rows, save_nifti, slicewise, voxels, write_study

from slicewise.inference.mask import Mask
from slicewise.inference.model import Model
from slicewise.inference.probability_maps import ProbabilityMaps
from slicewise_data.core.errors import NotApplicableError
from slicewise_data.core.files import safe_name
from slicewise_data.datasets import phantom

SMALL = (36, 36, 8)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def segment(model, out, monkeypatch):
    replace_network(monkeypatch)

    def run(source, *options, output=out, bundle=model):
        return slicewise("segment", bundle, source, "--output_dir", output, "--min_confidence", 0, *options)

    return run


@pytest.fixture
def study(tmp_path):
    write_study(tmp_path / "in" / "study", 40, SMALL)
    return tmp_path / "in" / "study"


def scan(path, seed):
    image = phantom.abdomen(seed, SMALL)[0]
    return save_nifti(image.voxels[0], image.affine, path)


def contents(folder):
    """The visible files, without the table and the report."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.name not in ("results.csv", "report.html")]
    named = {path.relative_to(folder).as_posix(): path for path in files}
    return {name: path.read_bytes() for name, path in named.items() if not name.startswith(".")}


def test_two_patients_files_of_one_name_keep_a_result_each(segment, tmp_path, out):
    first, second = scan(tmp_path / "A/t1.nii.gz", 1), scan(tmp_path / "B/t1.nii.gz", 2)
    segment(first).succeeded()
    mask = (out / "t1.nii.gz").read_bytes()
    printed = segment(second).succeeded().out
    one, other = rows(out)
    assert (out / one["output"]).read_bytes() == mask != (out / other["output"]).read_bytes()
    assert f"({second}): its result is {other['output']}" in printed
    moved = shutil.copytree(tmp_path / "B", tmp_path / "moved")
    assert "done before" in segment(moved).succeeded().out and rows(out) == [one, other]


def test_detached_data_files_tell_scans_apart(tmp_path, out):
    import SimpleITK

    for folder, level in (("A", 1), ("B", 2), ("B", 3)):
        (tmp_path / folder).mkdir(exist_ok=True)
        SimpleITK.WriteImage(
            SimpleITK.GetImageFromArray(np.full((3, 4, 4), level, np.int16)), tmp_path / folder / "x.mhd"
        )
        slicewise("convert", tmp_path / folder, "--output_dir", out).succeeded()
    assert [voxels(out / row["output"]).max() for row in rows(out)] == [1, 3]


@pytest.mark.parametrize("cut", [0, -99], ids=["header", "pixels"])
def test_a_file_that_cannot_be_read_costs_no_result(segment, study, out, cut):
    segment(study).succeeded()
    results, table, whole = contents(out), rows(out), (study / "0007.dcm").read_bytes()
    (study / "0007.dcm").write_bytes(whole[:cut])
    assert segment(study).status == 1 and contents(out) == results
    row = next(row for row in rows(out) if row["patient_id"])
    assert row["status"] == "failed" and "0007.dcm" in row["reason"] and "kept from an earlier run" in row["reason"]
    (study / "0007.dcm").write_bytes(whole)
    segment(study.parent).succeeded()
    assert rows(out) == table and contents(out).keys() == results.keys()


def test_a_scan_that_is_turned_down_has_no_mask_and_loses_none(segment, study, out, monkeypatch):
    def turn_down(*_):
        calls.append(1)
        raise NotApplicableError("it is unlike the training scans")

    segment(study).succeeded()
    results, calls = contents(out), []
    monkeypatch.setattr(Model, "finish", turn_down)
    for _ in range(2):
        segment(study, "--min_confidence", 0.9).refused("1 skipped", status=1)
        (row,) = rows(out)
        assert "unlike the training scans" in row["reason"] and "earlier/" in row["reason"] and not row["output"]
    assert len(calls) == 1 and all(name.startswith("earlier/") for name in contents(out))
    assert set(results.values()) < set(contents(out).values())
    assert rows(next(out.glob("earlier/*.csv")))[0]["status"] == "done"
    assert not viewable(out / "report.html")


def test_further_formats_add_to_a_result(segment, study, out):
    segment(study, "--formats", "nifti").succeeded()
    segment(study, "--formats", "seg").succeeded()
    assert "done before" in segment(study, "--formats", "nifti").succeeded().out
    assert sorted(Path(name).name for name in contents(out)) == ["mask.nii.gz", "seg.dcm"]


def test_results_among_the_scans_hide_none_of_them(segment, tmp_path):
    source = tmp_path / "in"
    own = scan(source / "a/x.nii.gz", 1)
    segment(own, output=own.parent).refused("in the way", status=1)
    assert list(own.parent.iterdir()) == [own]
    segment(scan(source / "a/y.nii", 2), output=own.parent).succeeded()
    for output in (tmp_path / "out", source / "a"):
        segment(source, output=output).succeeded()
        assert sorted(Path(row["input"]).name for row in rows(output)) == ["x.nii.gz", "y.nii"]


def test_convert_and_segment_keep_each_others_rows(segment, study, out):
    slicewise("convert", study, "--output_dir", out).succeeded()
    converted = rows(out)
    segment(study).succeeded()
    assert rows(out / "results-convert.csv") == converted and "liver_volume_ml" in rows(out)[0]


def test_a_row_says_that_its_result_was_taken_away(segment, tmp_path, out):
    segment(scan(tmp_path / "x.nii", 1)).succeeded()
    (out / "x.nii.gz").unlink()
    segment(scan(tmp_path / "y.nii", 2)).succeeded()
    assert [(row["output"], "no longer" in row["reason"]) for row in rows(out)] == [("", True), ("y.nii.gz", False)]


@pytest.mark.parametrize(
    ("writer", "lost"),
    [
        ("slicewise.inference.mask.Mask.save", "mask"),
        ("slicewise_data.dicom.seg_writer.write_seg", "seg"),
        ("slicewise_data.dicom.rtstruct_writer.write_rtstruct", "rtstruct"),
        ("slicewise.batch.segmenting.Segmenting._write_probabilities", "probabilit"),
        ("slicewise.batch.segmenting.slices_of", "picture"),
    ],
)
def test_an_output_that_cannot_be_written_costs_no_other(segment, study, out, monkeypatch, writer, lost):
    def fail(*_):
        raise RuntimeError("cannot open '/data/Müller, Erika/ct/1.dcm': no reason")

    monkeypatch.setattr(ProbabilityMaps, "__iter__", lambda _: ((value, np.zeros(SMALL)) for value in (1, 2, 3, 4)))
    formats = ("--formats", "nifti,seg,rtstruct,probabilities")
    with monkeypatch.context() as patch:
        patch.setattr(writer, fail)
        status = segment(study, *formats).status
    (row,), written = rows(out), contents(out).keys()
    assert (status, row["status"]) == ((0, "done") if lost == "picture" else (1, "failed"))
    assert lost in row["reason"].lower() and "no reason" in row["reason"] and "Erika" not in row["reason"]
    assert row["liver_volume_ml"]
    segment(study, *formats).succeeded()
    assert len(contents(out)) == 7 and written == {name for name in contents(out) if lost not in name}


def test_a_format_that_cannot_hold_the_scan_is_no_failure_unless_it_is_the_only_one(segment, study, out, monkeypatch):
    def refuse(*_):
        raise NotApplicableError("it does not fit")

    monkeypatch.setattr("slicewise_data.dicom.seg_writer.write_seg", refuse)
    segment(study, "--formats", "seg").refused("1 failed", status=1)
    segment(study).succeeded()
    assert rows(out)[0]["reason"] == "no SEG was written: it does not fit" and len(contents(out)) == 2


def test_a_file_in_the_way_costs_only_its_own_output(segment, study, out, tmp_path):
    segment(study, "--formats", "nifti").succeeded()
    own = next(out.glob("*/mask.nii.gz")).with_name("seg.dcm")
    own.write_text("the user's")
    segment(study).refused("1 failed", status=1)
    assert "seg.dcm is in the way" in rows(out)[0]["reason"] and own.read_text() == "the user's"
    assert own.with_name("rtstruct.dcm").exists()


def test_a_result_that_a_viewer_holds_open_is_replaced_later(segment, study, out, monkeypatch):
    def refusing(path, target, real=Path.replace):
        if target.name == "seg.dcm" and target.exists():
            raise PermissionError(errno.EACCES, "Access is denied")
        return real(path, target)

    segment(study).succeeded()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", refusing)
        segment(study, "--precision", "float32").refused("1 failed", status=1)
    assert "seg.dcm: it is open in another program" in rows(out)[0]["reason"]
    assert "done before" in segment(study, "--precision", "float32").succeeded().out and len(contents(out)) == 3


def test_damaged_files_do_not_name_the_patient(segment, tmp_path, out):
    source = tmp_path / "Müller, Erika"
    write_study(source / "ct", 40, SMALL, PatientName="P0040^P0040")
    (source / "ct/0003.dcm").rename(source / "ct/Müller_3.dcm").write_bytes((source / "ct/0004.dcm").read_bytes()[:-9])
    (source / "ct/0004.dcm").unlink()
    for name in ("ERIKA.CT.0002.IMA", "19640812.dcm", "IM000123.dcm", "Müller.zip"):
        (source / name).write_bytes(b"")
    (source / "scan.nrrd").write_bytes(b"NRRD0004\n")
    (source / "link.nii.gz").symlink_to(source / "gone")
    with zipfile.ZipFile(source / "export.zip", "w") as file:
        file.writestr("Müller Erika/0005.dcm", b"\0" * 128 + b"DICMbefore")
    (source / "export.zip").write_bytes((source / "export.zip").read_bytes().replace(b"before", b"after!"))
    printed = segment(source).refused("8 failed", status=1).out
    for text in ((out / "results.csv").read_text("utf-8"), (out / "report.html").read_text("utf-8")):
        assert not [word for word in ("müller", "erika", "1964", str(tmp_path)) if word in text.lower()]
        assert "IM000123.dcm" in text and "0005.dcm" in text and "P0040" in text
    assert "Müller_3.dcm" in printed and "ERIKA.CT.0002.IMA" in printed
    assert not [path for path in out.rglob("*.json") if "Erika" in path.read_text()]


def test_confidence_and_overlapping_structures(segment, model, study, out, tmp_path, monkeypatch):
    """A margin round the liver, in the user's own colour. The network's part is played by the phantom's labels."""

    def finish(_, prediction, volume):
        liver, margin = np.zeros((2, *volume.shape), np.uint8)
        liver[4:8, 4:8, 2:4], margin[2:10, 2:10, 1:5] = 1, 2
        mask = Mask([liver, margin], volume.affine, {1: "liver", 2: "liver/PRV", 3: "cyst"})
        mask.confidence = 0.9 if volume.modality else 0.61234
        mask.confidences = {"liver": 0.95, "liver/PRV": 0.5, "cyst": None}
        return mask

    bundle = shutil.copytree(model, tmp_path / "layered")
    plan = json.loads((bundle / "configs/plan.json").read_text())
    plan |= {"labels": {1: "liver", 2: "liver/PRV", 3: "cyst"}, "layers": [[1, 3], [2]], "keep_largest": []}
    plan |= {"closing": [], "traits": {1: {"colour": [1, 2, 3]}}, "experience": None}
    (bundle / "configs/plan.json").write_text(json.dumps({k: v for k, v in plan.items() if v is not None}))
    monkeypatch.setattr(Model, "finish", finish)
    scan(study.parent / "a/x.nii.gz", 1)
    segment(study.parent, bundle=bundle).succeeded()
    series, file = rows(out)
    assert [file[f"{name}confidence"] for name in ("", "liver_", "cyst_")] == ["0.612", "0.95", ""]
    assert float(file["liver/PRV_volume_ml"]) == pytest.approx(8 * float(file["liver_volume_ml"]), rel=1e-3)
    for folder in (out / series["output"] / "structures", out / "a/x.structures"):
        assert sorted(voxels(path).sum() for path in folder.iterdir()) == [0, 32, 256]
        assert voxels(folder / "liver.nii.gz").sum() == 32
    first, second = listing(out / "report.html")["lines"]
    assert 0.612 in first["cells"] and 0.9 in second["cells"] and {"#010203", 0.95} < set(first["structures"][0])


def test_a_model_of_other_structures_replaces_no_result(segment, model, study, out, tmp_path):
    segment(study).succeeded()
    segment(study, "--precision", "float32").succeeded()
    results = contents(out)
    assert len(results) == 3
    other = shutil.copytree(model, tmp_path / "other")
    plan = other / "configs/plan.json"
    plan.write_text(plan.read_text().replace('"liver"', '"lung"'))
    segment(study, bundle=other).succeeded()
    assert set(results.values()) < {content for name, content in contents(out).items() if name.startswith("earlier/")}
    assert rows(out)[0]["model"].startswith("other (")


def test_converted_image_survives_a_failure_after_it(study, out, monkeypatch):
    monkeypatch.setattr("slicewise.batch.converting.Converting._write_slices", lambda *_: 1 / 0)
    slicewise("convert", study, "--output_dir", out, "--slices", "png").refused("1 failed", status=1)
    assert voxels(out / rows(out)[0]["output"] / "image.nii.gz").shape == SMALL


def test_a_folder_of_release_0_2_keeps_its_results_and_rows(tmp_path, segment, out):
    shutil.copytree(Path(__file__).with_name("results_0_2"), out)
    old, results = rows(out), contents(out)
    segment(scan(tmp_path / "other/t1.nii.gz", 2)).succeeded()
    assert results.items() < contents(out).items() and len(rows(out)) == len(old) + 1
    for before in old:
        if "Erika" not in before["input"]:
            assert any(before.items() <= row.items() for row in rows(out))
    assert "Erika" not in (out / "results.csv").read_text()

    # The inputs that it was made from, of which the damaged one has been deleted.
    write_study(tmp_path / "in/ct", 40, SMALL, PatientName="P0040")
    write_study(tmp_path / "in/mr", 41, (8, 8, 3), Modality="MR")
    scan(tmp_path / "in/t1.nii.gz", 1)
    segment(tmp_path / "in").succeeded()
    assert [row["status"] for row in rows(out)].count("done") == 3 and len(rows(out)) == 4
    assert set(results.values()) < set(contents(out).values())


@pytest.mark.parametrize("text", ["CON", "nul.txt", "a:b", "x.", "患" * 200])
def test_names_suit_every_file_system(text):
    name = safe_name(text)
    assert len(name.encode()) < 220 and not name.upper().startswith(("CON", "NUL")) and name[-1].isalnum()
    assert ":" not in name
