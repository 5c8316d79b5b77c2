"""Several series of a study as the channels of one scan."""

import importlib.util
import json
import re
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
from nodes import Node, store
from scipy.spatial.transform import Rotation
from servers import Orthanc
from studies import aligned, sequences, write_mr, write_pet_ct, write_series
from support import BRIEF, dice, edit, rows, save_nifti, slicewise, unavailable, voxels

import slicewise as api
from slicewise.training.publish import work_folder
from slicewise_data.core.channels import ChannelChoice
from slicewise_data.core.regridding import resample_onto
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import open_dataset
from slicewise_data.datasets.survey import survey

TRAINING, UNSEEN = range(4), 9
SHORT = ["--steps", 20, "--batch_size", 4, "--plan", "patch_size=[32,32]", "--plan", 'planes=["axial"]']


@pytest.fixture(scope="module")
def mr_export(tmp_path_factory):
    root = tmp_path_factory.mktemp("mr")
    for seed in TRAINING:
        write_mr(root / f"patient_{seed}", seed, is_labelled=True)
    write_series(root / "patient_0" / "flair", sequences(0)[1], 0, "t2_flair Synthetic")
    return root


@pytest.fixture(scope="module")
def mr_model(mr_export, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "t1_t2"
    options = ["--dataset_dir", mr_export, "--output_dir", folder, "--channels", "T1,T2"]
    slicewise("train", "s_mlp", *options, *SHORT).succeeded()
    return folder


@pytest.fixture(scope="module")
def served_studies(tmp_path_factory):
    """A server's address, the folder that it was filled from, and the T2s of a whole study and of one without T1."""
    source = tmp_path_factory.mktemp("studies")
    uids = write_mr(source / "whole", UNSEEN), write_mr(source / "lacking", 11)
    shutil.rmtree(source / "lacking" / "t1")
    with Orthanc(tmp_path_factory.mktemp("orthanc")) as server, pytest.MonkeyPatch.context() as patch:
        server.start().upload(source)
        for name, value in zip(("USER", "PASSWORD"), server.credentials, strict=True):
            patch.setenv(f"SLICEWISE_DICOMWEB_{name}", value)
        yield server.url, source, uids


def segment(model, source, output, *options):
    result = slicewise("segment", model, source, "--output_dir", output, "--min_confidence", 0, *options)
    return result.status, {row["input"]: row for row in rows(output)}


def assert_same_prepared_cases(*models):
    def prepared(model):
        folders = [image.parent for image in work_folder(model).glob("cache/*/image.npy")]
        cases = [[np.load(folder / f"{name}.npy") for name in ("classes", "image")] for folder in folders]
        return sorted(cases, key=lambda case: case[0].tobytes())

    one, other = map(prepared, models)
    assert len(one) == len(TRAINING) - 1
    for (classes, image), (other_classes, other_image) in zip(one, other, strict=True):
        np.testing.assert_array_equal(classes, other_classes)
        # One step of float16.
        np.testing.assert_allclose(image, other_image, rtol=1e-3, atol=1e-3)


def test_two_sequences_give_the_same_masks_from_dicom_as_from_aligned_nifti(mr_model, mr_export, tmp_path):
    t2 = write_mr(tmp_path / "in" / "study", UNSEEN)
    channels, affine, truth = aligned(UNSEEN)
    for number in range(2):
        save_nifti(channels[..., number], affine, tmp_path / "in" / f"case_000{number}.nii.gz")
    status, found = segment(mr_model, tmp_path / "in", tmp_path / "out")
    mask = voxels(tmp_path / "out" / t2 / "mask.nii.gz")
    assert status == 0
    assert dice(mask > 0, truth > 0) > 0.8
    np.testing.assert_array_equal(mask, voxels(tmp_path / "out" / "case.nii.gz"))
    np.testing.assert_array_equal(mask, api.load(mr_model, min_confidence=0).segment(tmp_path / "in" / "study").voxels)
    assert pydicom.dcmread(tmp_path / "out" / t2 / "seg.dcm").ReferencedSeriesSequence[0].SeriesInstanceUID == t2
    assert "T1 is MR 't1_mprage_sag', resampled" in found[t2]["reason"]
    assert [row["reason"] for row in found.values() if row["status"] == "skipped"] == [f"it is the channel T1 of {t2}"]
    for column, channel in (("lesion_mean_intensity", 0), ("lesion_mean_intensity_T2", 1)):
        assert float(found[t2][column]) == pytest.approx(channels[mask > 0, channel].mean(), rel=1e-3)
    assert (found[t2]["intensity_unit"], found[t2]["intensity_unit_T2"]) == ("arbitrary", "arbitrary")

    # Training too: the same cases as NIfTI, in the same order, give a model that finds the series in DICOM.
    table = ["image,label,patient"]
    for seed in TRAINING:
        name = pydicom.dcmread(mr_export / f"patient_{seed}" / "t2" / "0000.dcm").SeriesInstanceUID
        image, affine, labels = aligned(seed)
        save_nifti(image, affine, tmp_path / "nifti" / f"{name}.nii.gz")
        save_nifti(labels, affine, tmp_path / "nifti" / f"{name}_gt.nii.gz")
        table.append(f"{name}.nii.gz,{name}_gt.nii.gz,P{seed:04d}")
    (tmp_path / "nifti" / "dataset.csv").write_text("\n".join(table))
    options = ["--dataset_dir", tmp_path / "nifti", "--output_dir", tmp_path / "twin", "--channels", "T1,T2"]
    slicewise("train", "s_mlp", *options, *SHORT).succeeded()
    twin = api.load(tmp_path / "twin", min_confidence=0)
    assert_same_prepared_cases(mr_model, tmp_path / "twin")
    # Training magnifies the rounding by which the two inputs differ, to about a hundredth.
    assert dice(twin.segment(Volume(np.moveaxis(channels, -1, 0), aligned(UNSEEN)[1])).voxels > 0, mask > 0) > 0.97
    assert twin.segment(tmp_path / "in" / "study").voxels.any()


def test_the_bundle_keeps_the_choice_and_nothing_of_the_studies(mr_model, mr_export, tmp_path):
    plan = json.loads((mr_model / "configs" / "plan.json").read_text())
    assert plan["series"] == {"names": ["T1", "T2"], "labelled": 1, "modalities": ["MR", "MR"], "shared_body": 1.0}
    text = "".join(path.read_text() for path in mr_model.rglob("*") if path.suffix in (".json", ".md"))
    assert not [word for word in ("mprage", "P0000", "1.2.826") if word in text]
    slicewise("evaluate", mr_model, "--dataset_dir", mr_export, "--output_dir", tmp_path).succeeded()


def test_a_missing_ambiguous_unaligned_or_damaged_series_fails_its_study_alone(mr_model, tmp_path):
    source = tmp_path / "in"
    uids = {seed: write_mr(source / str(seed), seed) for seed in range(10, 17)}
    shutil.rmtree(source / "11" / "t1")
    again = write_series(source / "12" / "again", sequences(12)[0], 12, "T1 repeated")
    edit(source / "13" / "t1", lambda dataset, _: setattr(dataset, "FrameOfReferenceUID", "1.2.3"))
    edit(source / "14" / "t1", lambda dataset, _: dataset.ImagePositionPatient.__setitem__(2, 900))
    for path in sorted((source / "15" / "t1").iterdir())[20:]:
        path.unlink()
    damaged = source / "16" / "t1" / "0003.dcm"
    damaged.write_bytes(damaged.read_bytes()[:-200])
    status, found = segment(mr_model, source, tmp_path / "out", "--formats", "nifti")
    assert (status, found[uids[10]]["status"]) == (1, "done")
    causes = {
        11: "has no series for T1; it has MR 'AX T2 TSE'",
        12: "2 series that could be T1",
        13: "shares no frame of reference with T2",
        14: "T1 covers only 0%",
        15: "of the body in common",
        16: "T1 (MR 't1_mprage_sag') cannot be read: 0003.dcm",
    }
    for seed, cause in causes.items():
        assert (found[uids[seed]]["status"], cause in found[uids[seed]]["reason"]) == ("failed", True), seed
        assert not (tmp_path / "out" / uids[seed]).exists()
    assert pydicom.dcmread(source / "11" / "t2" / "0000.dcm").StudyInstanceUID in found[uids[11]]["reason"]
    assert sum(row["status"] == "failed" for row in found.values()) == len(causes)

    status, found = segment(mr_model, source, tmp_path / "out", "--formats", "nifti", "--series_uid", again)
    assert (status, found[uids[12]]["status"]) == (0, "done")
    assert "'T1 repeated'" in found[uids[12]]["reason"]


def test_a_study_is_redone_when_any_of_its_series_changes(mr_model, tmp_path):
    t2 = write_mr(tmp_path / "in", UNSEEN)
    _, before = segment(mr_model, tmp_path / "in", tmp_path / "out", "--formats", "nifti")
    edit(tmp_path / "in" / "t1", lambda dataset, _: setattr(dataset, "RescaleSlope", "2.00"))
    _, after = segment(mr_model, tmp_path / "in", tmp_path / "out", "--formats", "nifti")
    means = [float(found[t2]["lesion_mean_intensity"]) for found in (before, after)]
    assert means[1] == pytest.approx(2 * means[0], rel=0.01)


def test_a_server_gives_each_study_its_series(mr_model, served_studies, tmp_path):
    url, source, (whole, lacking) = served_studies
    status, found = segment(mr_model, url, tmp_path / "out", "--formats", "nifti")
    assert (status, found[whole]["status"], found[lacking]["status"]) == (1, "done", "failed")
    assert [row["description"] for row in found.values() if row["status"] == "skipped"] == ["t1_mprage_sag"]
    assert "has no series for T1" in found[lacking]["reason"]
    expected = api.load(mr_model, min_confidence=0).segment(source / "whole").voxels
    np.testing.assert_array_equal(voxels(tmp_path / "out" / whole / "mask.nii.gz"), expected)


@pytest.mark.parametrize("on_server", [False, True])
def test_monai_label_shows_one_series_and_gives_the_model_all(
    mr_model, served_studies, on_server, tmp_path, monkeypatch
):
    if not importlib.util.find_spec("monailabel"):
        unavailable("MONAI Label is not installed; run python -m slicewise.label.install")
    from monailabel.config import settings

    from slicewise.label.app import SlicewiseApp
    from slicewise.training.job import TrainingJob

    url, source, (whole, lacking) = served_studies
    for setting in ("MONAI_LABEL_SESSIONS", "MONAI_LABEL_AUTO_UPDATE_SCORING"):
        monkeypatch.setattr(settings, setting, False)
    own = shutil.copytree(mr_model, tmp_path / "model")
    options = json.dumps({"models": [str(own)], "labels": [], "store": False, "trust_config": False})
    studies = url if on_server else str(source)
    app = SlicewiseApp(str(tmp_path / "out" / "app"), studies, {"slicewise": options, "server_mode": "true"})
    assert sorted(app.datastore().list_images()) == sorted([whole, lacking])
    channels, _, truth = aligned(UNSEEN)
    np.testing.assert_array_equal(voxels(app.datastore().get_image_uri(whole)), channels[..., 1])

    request = {"model": "model", "min_confidence": 0}
    mask = Path(shutil.move(app.infer(request | {"image": whole})["file"], tmp_path))
    assert dice(voxels(mask) > 0, truth > 0) > 0.8
    with pytest.raises(api.SlicewiseError, match="has no series for T1"):
        app.infer(request | {"image": lacking})

    app.datastore().save_label(whole, str(mask), "final", {"label_info": [{"name": "lesion", "idx": 1}]})
    jobs = []
    monkeypatch.setattr(TrainingJob, "run", lambda job: jobs.append(job))
    monkeypatch.setattr("slicewise.label.sides.Sides.held_out", lambda *_: [])
    app.train({"model": "model"})
    (case,) = jobs[0].dataset.cases
    np.testing.assert_allclose(np.moveaxis(case.read(None)[0].voxels, 0, -1), channels, atol=0.1)
    assert jobs[0].dataset.series.names == ("T1", "T2")


def test_check_names_the_series_that_are_not_used(mr_export, tmp_path):
    said = slicewise("check", mr_export, "--output_dir", tmp_path).succeeded().out
    assert "MR 't1_mprage_sag' (4), MR 't2_flair ***' (1)" in said
    assert "--channels" in said
    said = slicewise("check", mr_export, "--output_dir", tmp_path, "--channels", "T1,T2").succeeded().out
    assert "1 other series of these patients: MR 't2_flair ***' (1)" in said
    failed = slicewise("check", mr_export, "--output_dir", tmp_path, "--channels", "T2,FLAIR")
    assert (failed.status, failed.err.count("has no series for FLAIR")) == (1, 3)
    with pytest.raises(api.SlicewiseError, match="drawn on MR 'AX T2 TSE', which is none of the channels"):
        api.check(mr_export, tmp_path, channels=["T1"])
    slicewise("check", mr_export, "--output_dir", tmp_path, "--channels", "T1,t1").refused("twice")


def test_convert_writes_aligned_channels_that_train(mr_export, tmp_path):
    slicewise("convert", mr_export, "--output_dir", tmp_path / "out", "--channels", "T1,T2").succeeded()
    (row,) = (row for row in rows(tmp_path / "out") if row["status"] == "done" and row["patient_id"] == "P0001")
    np.testing.assert_allclose(voxels(tmp_path / "out" / row["output"] / "image.nii.gz"), aligned(1)[0], atol=0.1)
    slicewise("check", tmp_path / "out", "--output_dir", tmp_path / "check", "--channels", "T1,T2").succeeded()
    failed = slicewise("check", tmp_path / "out", "--output_dir", tmp_path / "check", "--channels", "T1,T2,PD")
    assert "it has 2 channel(s), but those named are T1, T2, PD" in failed.err


@pytest.mark.parametrize("degrees", [0, 20])
def test_resampling_keeps_each_value_in_its_place(degrees):
    def ramp(affine, shape):
        return nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1)) @ [1, 10, 100]

    turn = Rotation.from_euler("x", degrees, degrees=True).as_matrix()
    coarse, fine = nib.affines.from_matvec(turn * [-4, 4, 3], [30, 2, 1]), np.diag([1.5, 1.0, 2.0, 1.0])
    voxels, covered = resample_onto(Volume(ramp(coarse, (7, 6, 8)), coarse), Volume(np.ones((24, 30, 14)), fine), -7)
    at = nib.affines.apply_affine(np.linalg.solve(coarse, fine), np.moveaxis(np.indices(voxels.shape), 0, -1))
    within, beyond = ((at >= 0) & (at <= [6, 5, 7])).all(-1), ((at < -0.51) | (at > [6.51, 5.51, 7.51])).any(-1)
    np.testing.assert_allclose(voxels[within], ramp(fine, voxels.shape)[within], rtol=1e-5)
    assert covered[within].all() and beyond.any() and not covered[beyond].any() and (voxels[beyond] == -7).all()


def test_mask_files_beside_a_study_are_its_labels(tmp_path):
    for seed in range(2):
        write_mr(tmp_path / "data" / f"case_{seed}", seed)
        _, affine, labels = aligned(seed)
        save_nifti(labels, affine, tmp_path / "data" / f"case_{seed}" / "lesion.nii.gz")
    surveyed = survey(open_dataset(tmp_path / "data", ChannelChoice.of("T2,T1")), [])
    surveyed.raise_problems()
    assert [print_.channels for print_ in surveyed.prints.values()] == [2, 2]


def test_pet_is_learnt_and_measured_in_suv(tmp_path):
    for seed in range(3):
        write_pet_ct(tmp_path / "data" / str(seed), seed, is_labelled=True)
    options = ["--dataset_dir", tmp_path / "data", "--output_dir", tmp_path / "model", "--channels", "CT,PT"]
    slicewise("train", "s_mlp", *options, *BRIEF).succeeded()
    plan = api.load(tmp_path / "model").plan
    assert [channel.window for channel in plan.channels if channel.source == 1] == [(0, 24), (0, 5)]

    sound = write_pet_ct(tmp_path / "in" / "sound", 5)
    unweighed = write_pet_ct(tmp_path / "in" / "unweighed", 6, PatientWeight=None)
    other = write_mr(tmp_path / "in" / "mr", 7)
    _, found = segment(tmp_path / "model", tmp_path / "in", tmp_path / "out", "--formats", "nifti")
    assert [found[uid]["status"] for uid in (sound, unweighed, other)] == ["done", "failed", "skipped"]
    assert (found[sound]["intensity_unit"], found[sound]["intensity_unit_PT"]) == ("HU", "SUVbw")
    assert "PT is PT 'WB', resampled" in found[sound]["reason"]
    assert re.search(r"Mean PT\W+(unit\W+)?SUVbw", (tmp_path / "out" / "report.html").read_text())
    assert "no PatientWeight" in found[unweighed]["reason"]

    unweighed = write_pet_ct(tmp_path / "data" / "unweighed", 6, is_labelled=True, PatientWeight=None)
    failed = slicewise("check", tmp_path / "data", "--output_dir", tmp_path / "check", "--channels", "CT,PT")
    assert f"{unweighed}: it is not in SUV" in failed.err


@pytest.mark.parametrize(
    ("name", "taken", "passed_over"),
    [
        ("T1", ["t1_mprage_sag", "AX T1+C", "eT1W_SE", "3DT1", "T1 FLAIR"], ["T12 spine", "dyn post1", "T2"]),
        ("T2", ["t2_tse", "T2W"], ["t2_tirm_dark-fluid", "T2 FLAIR", "T2*", "t2_star"]),
        ("T2 FLAIR", ["Ax FLAIR T2"], ["T1 FLAIR"]),
        ("T1 -post", ["T1 pre"], ["T1 post", "t1_tse_POST"]),
        ("T1|MPRAGE", ["MPRAGE", "T1"], ["DWI"]),
        ("t1_tse", ["T1 TSE tra"], ["t1_se"]),
        ("DWI :DiffusionBValue-800", ["DWI"], ["ADC"]),
        ("DWI :DiffusionBValue-80", [], ["DWI"]),
        ("CT", [], ["CT like"]),
    ],
)
def test_a_name_takes_the_descriptions_that_the_manual_says(name, taken, passed_over):
    choice = ChannelChoice.of(name)
    assert [text for text in (*taken, *passed_over) if choice.fits(0, "MR", text, "DiffusionBValue-800")] == taken


def test_a_node_waits_for_all_the_channels_of_a_study(mr_model, tmp_path):
    t2 = write_mr(tmp_path / "study", UNSEEN)
    t1 = pydicom.dcmread(tmp_path / "study/t1/0000.dcm").SeriesInstanceUID
    with Node(tmp_path / "out").up(mr_model, "--min_confidence", 0, "--keep_minutes", 0.001) as node:
        assert store(node.port, tmp_path / "study/t1")
        node.row(t1, status="failed", reason="has no series for T2")
        assert store(node.port, tmp_path / "study/t2")
        node.row(t2, status="done")
        node.row(t1, status="skipped", reason="it is the channel T1")
    expected = api.load(mr_model, min_confidence=0).segment(tmp_path / "study").voxels
    np.testing.assert_array_equal(voxels(node.output / t2 / "mask.nii.gz"), expected)
    assert len(rows(node.output)) == 2
