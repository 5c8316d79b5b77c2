"""Series as real scanners and archives export them, each with the behaviour that its expected.json asks for."""

import json
import subprocess

import nibabel as nib
import numpy as np
import pytest
from support import dice, rows, slicewise, tool, values_at, voxels


def problems_with(folder, output):
    expected = json.loads((folder / "expected.json").read_text())
    result = slicewise("convert", folder, "--output_dir", output)
    table, kind = rows(output), expected["expect"]
    done = [row for row in table if row["status"] == "done"]
    if kind == "skip":
        assert table and all(row["status"] == "skipped" and row["reason"] for row in table)
        return
    if kind == "refuse":
        assert result.status == 1 and not done and ".dcm" in table[0]["reason"]
        return
    result.succeeded()
    for series in expected["series"]:
        own = [row for row in done if row["input"].startswith(series["series_uid"])]
        images = [nib.load(output / row["output"] / "image.nii.gz") for row in own]
        if kind == "split":
            assert len(own) > 1 and series["n_slices"] in (sum(image.shape[2] for image in images), images[0].shape[2])
            continue
        (image,), (row,) = images, own
        assert ("resampled" in row["reason"]) == (kind == "resample")
        found = values_at(image, np.array([probe["lps"] for probe in series["probes"]]) * [-1, -1, 1])
        wanted = [probe["value"] for probe in series["probes"]]
        # Uneven slices fall between the grid's, so their values are interpolated.
        assert found == pytest.approx(wanted, abs=150 if "uneven" in row["reason"] else 1e-3)
        assert kind == "resample" or image.shape[2] == series["n_slices"]


def test_every_case_behaves_as_specified(public_data, tmp_path, subtests):
    folders = sorted((public_data / "dicom_cases").iterdir())
    assert len(folders) == 38
    for folder in folders:
        with subtests.test(folder.name):
            problems_with(folder, tmp_path / folder.name)


def test_results_for_real_series_are_valid_dicom(public_data, model, tmp_path):
    slicewise("segment", model, public_data / "dicom_cases", "--output_dir", tmp_path, "--min_confidence", 0)
    assert [row["reason"][:7] for row in rows(tmp_path) if row["status"] == "failed"] == ["005.dcm"]
    files = list(tmp_path.glob("*/*.dcm"))
    assert len(files) > 40
    for file in files:
        report = subprocess.run([tool("dciodvfy"), file], capture_output=True, text=True).stderr
        assert not [line for line in report.splitlines() if line.startswith("Error")], file


def test_liver_and_lung_run_as_one_batch(public_data, model, tmp_path):
    (source := tmp_path / "in").mkdir()
    (source / "liver").symlink_to(public_data / "liver_ct" / "dicom")
    (source / "lung").symlink_to(public_data / "lung_rtstruct")
    # The model knows only drawn phantoms, so it turns real scans down unless it is told to take them.
    assert slicewise("segment", model, source, "--output_dir", tmp_path / "out").status == 1
    assert sum("unlike the training scans" in row["reason"] for row in rows(tmp_path / "out")) == 5
    slicewise("segment", model, source, "--output_dir", tmp_path / "out", "--min_confidence", 0).succeeded()
    assert [row["status"] for row in rows(tmp_path / "out")].count("done") == 5


@pytest.mark.parametrize("patient", ["pat_1", "pat_2", "pat_3", "pat_4"])
def test_rasterised_contours_agree_with_plastimatch(public_data, patient, tmp_path):
    source = public_data / "lung_rtstruct" / patient
    slicewise("convert", source, "--output_dir", tmp_path / "ours").succeeded()
    (ours,), (contours,) = (tmp_path / "ours").glob("*/labels.nii.gz"), source.glob("*_RS_*")
    options = ["--input", contours, "--fixed", ours.with_name("image.nii.gz"), "--prefix-format", "nii.gz"]
    subprocess.run([tool("plastimatch"), "convert", *options, "--output-prefix", f"{tmp_path}/theirs/"], check=True)
    score = dice(voxels(ours) > 0, voxels(tmp_path / "theirs" / "GTV-1.nii.gz") > 0)
    print(f"Dice {score:.4f}")
    assert score >= 0.98


def test_rtstruct_data_set_trains_directly(public_data, tmp_path):
    arguments = ["--dataset_dir", public_data / "lung_rtstruct", "--output_dir", tmp_path / "m", "--steps", 40]
    slicewise("train", "s_mlp", *arguments).succeeded()
    assert json.loads((tmp_path / "m/docs/scores.json").read_text())["dice"]["GTV-1"] > 0.2
