"""The MONAI Label app in this process, called as its endpoints call it and read as 3D Slicer reads it."""

import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
import requests
import SimpleITK as sitk
from partial_labels import scribbled
from scipy import ndimage
from support import dice, save_nifti, slicewise, small_case, unavailable, write_annotated, write_study

from slicewise.inference.mask import Mask
from slicewise.label.models import ServedModel
from slicewise_data import formats
from slicewise_data.core.errors import InputError, NotApplicableError
from slicewise_data.core.files import read_json, write_json
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.datasets import open_dataset, phantom
from slicewise_data.datasets.splits import split

NAMES = list(phantom.LABELS.values())
SMALL = (36, 36, 14)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Builds the app as `slicewise label MODEL --studies STUDIES --labels LABELS` does."""
    if not importlib.util.find_spec("monailabel"):
        unavailable("MONAI Label is not installed; run python -m slicewise.label.install")
    from monailabel.config import settings

    from slicewise.label.app import SlicewiseApp

    monkeypatch.setattr(settings, "MONAI_LABEL_SESSIONS", False)
    monkeypatch.setattr(settings, "MONAI_LABEL_AUTO_UPDATE_SCORING", False)
    apps = []

    def build(model, studies, labels=()):
        options = {"models": [str(model)], "labels": list(labels), "store": False, "trust_config": False}
        conf = {"slicewise": json.dumps(options), "server_mode": "true"}
        apps.append(SlicewiseApp(str(tmp_path / "out/app"), str(studies), conf))
        return apps[-1]

    yield build
    for app in apps:
        if observer := getattr(app.datastore(), "_observer", None):
            observer.stop()


@pytest.fixture
def own(model, tmp_path):
    """A copy of the trained model, without its work folder."""
    return shutil.copytree(model, tmp_path / "organs")


@pytest.fixture
def lessons(monkeypatch):
    """What Train would learn from and validate on, as labels by scan, in place of the training itself."""
    from slicewise.training.job import TrainingJob

    def train(app):
        jobs = []
        monkeypatch.setattr(TrainingJob, "run", lambda job: jobs.append(job))
        app.train({"model": next(iter(app.models))})
        cases = {case.name: case.read(None)[1] for case in jobs[0].dataset.cases}
        held_out = set(jobs[0].held_out)
        return {name: labels for name, labels in cases.items() if name not in held_out}, held_out

    return train


def scans(folder, seeds, case=phantom.abdomen):
    """Writes a phantom for each name in `seeds`, and returns their labels by name."""
    labels = {}
    for name, seed in seeds.items():
        image, labels[name] = case(seed)
        save_nifti(image.voxels[0], image.affine, folder / f"{name}.nii.gz")
    return labels


def run(app, image, **options):
    """The reply's parameters, its file, and the segments by name. Slicer gives the nth name the value n."""
    result = app.infer({"model": next(iter(app.models)), "image": image, "result_extension": ".nrrd", **options})
    listed, path = result["params"]["label_names"], Path(result["file"])
    path = Path(shutil.move(path, app.datastore().folder.parent))
    voxels = sitk.GetArrayFromImage(sitk.ReadImage(path)).T
    segments = {name: voxels == place for place, name in enumerate(sorted(listed, key=listed.get), start=1)}
    return result["params"], path, segments


def submit(app, image, segments, affine):
    """As Slicer does by default: one map, numbered by place, in which later segments hide earlier ones."""
    flat = np.zeros(next(iter(segments.values())).shape, np.uint8)
    for place, mask in enumerate(segments.values(), start=1):
        flat[mask] = place
    listed = [{"name": name, "idx": place} for place, name in enumerate(segments, start=1)]
    send(app, image, flat, affine, label_info=listed, client_id="user")


def send(app, image, voxels, affine, **info):
    path = save_nifti(voxels, affine, Path(app.app_dir) / "upload.nii.gz")
    app.datastore().save_label(image, str(path), "final", info)


def segments_of(labels):
    return {name: labels[value] for value, name in labels.names.items()}


def saved(app, image):
    return app.datastore().read(image)[1]


def are_equal(labels, segments):
    return set(labels.names.values()) == set(segments) and all(
        np.array_equal(labels[name], mask) for name, mask in segments.items()
    )


def change_plan(bundle, **fields):
    """What the plan holds by label value is dropped, as the values change."""
    plan = read_json(bundle / "configs/plan.json")
    kept = {key: value for key, value in plan.items() if key not in ("keep_largest", "closing", "experience")}
    write_json(bundle / "configs/plan.json", kept | fields)


def with_margin(labels, name="liver_PRV"):
    """The liver, and a margin that holds it."""
    return {name: ndimage.binary_dilation(labels["liver"], iterations=2), "liver": labels["liver"]}


def test_values_with_gaps_keep_their_names_in_run_submit_and_train(start, own, lessons, tmp_path):
    values = {1: 2, 2: 3, 3: 7, 4: 300}
    traits = {2: {"aliases": ["Leber"], "colour": [1, 2, 3]}}
    labels = {values[value]: name for value, name in phantom.LABELS.items()}
    change_plan(own, labels=labels, traits=traits)
    truth = scans(tmp_path / "scans", {"a": 40, "b": 41})
    app = start(own, tmp_path / "scans")
    info = app.info()["models"]["organs"]
    assert info["labels"] == dict(zip(NAMES, (1, 2, 3, 4), strict=True)) and info["label_colors"]["liver"] == (1, 2, 3)

    segments = run(app, "a")[2]
    assert all(dice(segments[name], truth["a"][name]) > 0.6 for name in NAMES)
    layered = formats.read_labels(run(app, "a", as_seg_nrrd=True)[1])
    assert are_equal(layered, segments) and layered.colour_of(1) == (1, 2, 3)
    assert app.info()["models"]["organs"]["config"]["as_seg_nrrd"] is True

    submit(app, "a", segments, truth["a"].affine)
    spelt = {"Kidney_L": truth["b"]["left_kidney"], "Leber": truth["b"]["liver"]}
    submit(app, "b", spelt, truth["b"].affine)
    learnt, held_out = lessons(app)
    assert held_out == {"a"} and are_equal(saved(app, "a"), segments)
    assert are_equal(learnt["b"], {"left_kidney": spelt["Kidney_L"], "liver": spelt["Leber"]})

    # Without names, both the model's values and Run's are understood, unless the label fits both.
    for table in ([0, 2, 3, 7, 300], [0, 1, 2, 3, 4]):
        send(app, "b", np.array(table, np.uint16)[truth["b"].voxels], truth["b"].affine)
        assert are_equal(saved(app, "b"), segments_of(truth["b"]))
    with pytest.raises(InputError, match="may mean liver or spleen"):
        send(app, "b", 2 * truth["b"]["liver"].astype(np.uint8), truth["b"].affine)


def test_least_confident_scan_comes_first_and_a_foreign_one_last(start, model, tmp_path):
    image = phantom.abdomen(22)[0]
    noise = np.random.default_rng(0).normal(0, 400, image.shape)
    kinds = {"clear": image.voxels[0], "blurred": ndimage.gaussian_filter(image.voxels[0], 1), "noise": noise}
    for name, voxels in kinds.items():
        save_nifti(voxels.astype(np.int16), image.affine, tmp_path / f"scans/{name}.nii")
    app = start(model, tmp_path / "scans")
    offers = [app.next_sample({"strategy": "uncertainty"}) for _ in kinds]
    assert [offer["id"] for offer in offers] == ["blurred", "clear", "noise"]

    shown = app.info()["models"]["model"]["config"]
    with pytest.raises(NotApplicableError, match=r"turns this scan down: .*noise.* set min_confidence to 0"):
        run(app, "noise", **shown)
    # Slicer sends what is typed into its options as text.
    assert run(app, "noise", min_confidence="0")[0]["confidence"] == 0
    reply = run(app, "clear", **shown)[0]
    assert reply["confidence"] == offers[1]["confidence"] > offers[0]["confidence"] > 0
    assert list(json.loads(json.dumps(reply))["confidences"]) == NAMES
    with pytest.raises(NotApplicableError, match="confidence of only"):
        run(app, "blurred", min_confidence=1)
    with pytest.raises(InputError, match="from 0 to 1"):
        run(app, "clear", min_confidence="high")


@pytest.mark.parametrize("name", ["inference", "train"])
def test_an_edited_config_is_refused_at_the_start(start, own, tmp_path, name):
    config = read_json(own / f"configs/{name}.json")
    write_json(own / f"configs/{name}.json", config | {"initialize": [*config["initialize"], "$None"]})
    slicewise("label", own, "--studies", tmp_path, "--port", -1).refused(f"{name}.json", "--trust_config")
    # Trusted, it gets as far as the port.
    slicewise("label", own, "--studies", tmp_path, "--port", -1, "--trust_config").refused("cannot listen")


def test_slicers_idx_counts_segments_that_it_leaves_out(start, tmp_path):
    (truth,) = scans(tmp_path / "scans", {"a": 0}, small_case).values()
    app = start("s_mlp", tmp_path / "scans", NAMES)
    listed = [{"name": name, "idx": place} for place, name in enumerate(NAMES, start=2)]
    send(app, "a", 2 * truth["spleen"].astype(np.uint8), truth.affine, label_info=listed, client_id="user")
    assert saved(app, "a").names == {2: "spleen"}


def test_wrong_values_are_named_at_submit_and_at_train(start, own, lessons, tmp_path):
    truth = scans(tmp_path / "scans", {"a": 40, "b": 41, "swapped": 42, "nine": 43})
    for name, table in (("swapped", [0, 2, 1, 3, 4]), ("nine", [0, 1, 2, 3, 9])):
        voxels = np.array(table, np.uint8)[truth[name].voxels]
        save_nifti(voxels, truth[name].affine, tmp_path / f"scans/labels/final/{name}.nii.gz")
    app, affine, right = start(own, tmp_path / "scans"), truth["a"].affine, segments_of(truth["a"])

    with pytest.raises(InputError, match="holds the value 9, which the model does not declare"):
        send(app, "a", 9 * right["liver"].astype(np.uint8), affine)
    with pytest.raises(InputError, match="holds the value 2, for which it gives no name"):
        send(app, "a", 2 * right["liver"].astype(np.uint8), affine, label_info=[{"name": "liver"}])
    with pytest.raises(InputError, match="no structure Segment_1"):
        submit(app, "a", {"Segment_1": right["liver"]}, affine)
    swapped = right | {"liver": right["spleen"], "spleen": right["liver"]}
    with pytest.raises(InputError, match="label of a was not saved: liver is drawn where the model finds spleen"):
        submit(app, "a", swapped, affine)
    assert "a" in app.datastore().get_unlabeled_images()
    submit(app, "a", swapped, affine)
    submit(app, "b", segments_of(truth["b"]), truth["b"].affine)

    learnt, held_out = lessons(app)
    assert {*learnt, *held_out} == {"a", "b"}
    left_out = app.info()["train_stats"]["organs"]["left_out"]
    assert "value 9" in left_out["nine"] and "where the model finds" in left_out["swapped"]


def test_validation_is_by_patient_and_never_holds_what_was_learnt(start, own, lessons, tmp_path):
    seeds = {"ann_scan1": 40, "ann_scan2": 41, "bob_scan1": 42, "bob_scan2": 43, "cy": 44}
    truth = scans(tmp_path / "scans", seeds, small_case)
    formats.write_labels(truth["ann_scan1"], tmp_path / "scans/labels/final/ann_scan1.seg.nrrd")
    app = start(own, tmp_path / "scans")

    def label(*images):
        for image in images:
            submit(app, image, {"liver": truth[image]["liver"]}, truth[image].affine)

    # Correcting a label that came with its scan does not make the scan new.
    label("ann_scan1", "ann_scan2")
    assert [path.name for path in tmp_path.glob("scans/labels/final/ann_scan1*")] == ["ann_scan1.nii.gz"]
    with pytest.raises(InputError, match="two patients"):
        lessons(app)
    label("bob_scan1", "bob_scan2")
    assert lessons(app)[1] == {"bob_scan1", "bob_scan2"}

    # Weights that were trained elsewhere since may have learnt from every label there was.
    weights = own / "models/model.pt"
    weights.write_bytes(weights.read_bytes() + b"\0")
    with pytest.raises(InputError, match="new patient"):
        lessons(app)


def test_training_scans_are_recognised_under_other_names(start, own, model, dataset, lessons, tmp_path):
    shutil.copytree(f"{model}.work/cache", f"{own}.work/cache")
    one, other, *_ = (int(case.name[-3:]) for case in split(open_dataset(dataset).cases)[0])
    truth = scans(tmp_path / "scans", {"old_a": one, "old_b": other, "unseen": 40})
    app = start(own, tmp_path / "scans")
    for image, labels in truth.items():
        submit(app, image, {"liver": labels["liver"]}, labels.affine)
    assert lessons(app)[1] == {"unseen"}


def test_dicom_patients_stay_on_one_side(start, lessons, tmp_path):
    uids = {seed: write_study(tmp_path / f"export/{seed}", seed, SMALL, PatientID=f"P{seed % 2}") for seed in range(4)}
    app = start("s_mlp", tmp_path / "export", NAMES)
    for seed, uid in uids.items():
        submit(app, uid, segments_of(small_case(seed)[1]), small_case(seed)[1].affine)
    assert lessons(app)[1] in ({uids[0], uids[2]}, {uids[1], uids[3]})


def test_rejected_labels_and_a_models_own_results_are_no_labels(start, tmp_path):
    for seed, status in enumerate(("APPROVED", "REJECTED", "UNAPPROVED")):
        write_annotated(tmp_path / f"export/{seed}", *small_case(seed), seed)
        structure_set = pydicom.dcmread(tmp_path / f"export/{seed}/rtstruct")
        structure_set.ApprovalStatus = status
        structure_set.save_as(tmp_path / f"export/{seed}/rtstruct")
    store = start("s_mlp", tmp_path / "export", NAMES).datastore()
    assert [store.patient_of(image) for image in store.get_labeled_images()] == ["P0000"]


def test_sources_keep_their_own_labels_in_one_output_folder(start, tmp_path):
    uid, other = write_study(tmp_path / "first/1", 1, SMALL), write_study(tmp_path / "second/2", 2, SMALL)
    # An anonymiser has given another patient's scan the same UID and PatientID.
    write_study(tmp_path / "second/3", 3, SMALL, SeriesInstanceUID=uid, PatientID="P0001")
    image, truth = small_case(1)
    # As release 0.2.0 left it.
    save_nifti(image.voxels[0], image.affine, tmp_path / f"out/studies/{uid}.nii.gz")
    backwards = np.array([0, 4, 3, 2, 1], np.uint8)[truth.voxels]
    save_nifti(backwards, truth.affine, tmp_path / f"out/studies/labels/final/{uid}.nii.gz")
    listed = [{"name": name, "idx": place} for place, name in enumerate(reversed(NAMES), start=1)]
    record = {"ts": 1, "name": f"{uid}.nii.gz"}
    final = {"ext": ".nii.gz", "info": record | {"label_info": listed, "client_id": "user"}}
    objects = {uid: {"image": {"ext": ".nii.gz", "info": record}, "labels": {"final": final}}}
    write_json(tmp_path / "out/studies/datastore_v2.json", {"name": "", "description": "", "objects": objects})

    second = start("s_mlp", tmp_path / "second", NAMES)
    assert [second.info()["datastore"][key] for key in ("total", "completed")] == [2, 0]
    assert not second.datastore().json()["objects"] and not second.datastore().get_image_uri(uid)
    (twin,) = set(second.datastore().list_images()) - {other}
    submit(second, twin, segments_of(small_case(3)[1]), small_case(3)[1].affine)
    assert np.array_equal(second.datastore().read(twin)[0].voxels, small_case(3)[0].voxels)

    upload = str(tmp_path / f"out/studies/{twin}.nii.gz")
    with pytest.raises(InputError, match="another scan"):
        second.datastore().add_image(uid, upload, {})
    assert second.datastore().add_image("uploaded", upload, {}) in second.datastore().list_images()

    first = start("s_mlp", shutil.move(tmp_path / "first", tmp_path / "moved"), NAMES)
    assert first.datastore().list_images() == [uid]
    assert first.datastore().get_labeled_images() == [uid] and are_equal(saved(first, uid), segments_of(truth))
    assert start("s_mlp", tmp_path / "second", NAMES).datastore().get_labeled_images() == [twin]


@pytest.mark.parametrize("kind", ["rtstruct", "seg"])
def test_overlaps_in_dicom_labels_stay_whole_and_mend_flat_ones(start, lessons, tmp_path, kind):
    cases = [small_case(seed) for seed in range(3)]
    wholes = [with_margin(labels, "zone") for _, labels in cases]
    for seed in (0, 1):
        traits = {"zone": Traits(colour=(255, 0, 0))}
        drawn = Structures.from_masks(wholes[seed].items(), SMALL, cases[seed][0].affine, traits)
        write_annotated(tmp_path / f"export/{seed}", cases[seed][0], drawn, seed, kind)
    uid = write_study(tmp_path / "export/new", 2, SMALL)
    app = start("s_mlp", tmp_path / "export", ["Liver", "zone"])
    submit(app, uid, wholes[2], cases[2][0].affine)
    assert are_equal(saved(app, uid), wholes[2])
    learnt, _ = lessons(app)
    assert len(learnt) == 2
    for labels in learnt.values():
        assert any(are_equal(labels, {"Liver": whole["liver"], "zone": whole["zone"]}) for whole in wholes)


@pytest.mark.parametrize(
    ("outer", "inner", "is_filled"),
    [
        ("Cord +0.3cm", "SpinalCord", True),
        ("L PAROTID PRV", "Parotid_L", True),
        ("PTV70", "GTV", True),
        ("BODY", "liver", True),
        ("LUNGS", "Lung_L", True),
        ("PTV-GTV", "GTV", False),
        ("myocardium", "left ventricle", False),
    ],
)
def test_names_tell_a_margin_from_a_true_ring(start, tmp_path, outer, inner, is_filled):
    (truth,) = scans(tmp_path / "scans", {"a": 0}, small_case).values()
    around, core = with_margin(truth).values()
    app = start("s_mlp", tmp_path / "scans", [inner, outer])
    submit(app, "a", {outer: around, inner: core}, truth.affine)
    assert are_equal(saved(app, "a"), {outer: around if is_filled else around & ~core, inner: core})


def test_a_layered_models_masks_come_back_whole(start, own, tmp_path, monkeypatch):
    (truth,) = scans(tmp_path / "scans", {"a": 0}, small_case).values()
    field = np.zeros(SMALL, bool)
    field[int(ndimage.center_of_mass(truth["spleen"])[0]) :, :, 6:] = True
    whole = with_margin(truth, "zone") | {"field": field & ~with_margin(truth)["liver_PRV"], "spleen": truth["spleen"]}
    found = Structures.from_masks(whole.items(), SMALL, truth.affine)
    change_plan(own, labels=found.names, layers=[[2, 3], [1, 4]])
    assert 0.1 < found.overlaps()[1, 3] < 0.9
    monkeypatch.setattr(ServedModel, "segment", lambda *_, **__: Mask(found.layers, found.affine, found.names))
    app = start(own, tmp_path / "scans")

    layered = run(app, "a", as_seg_nrrd=True)[1]
    listed = [{"name": name, "idx": value} for value, name in found.names.items()]
    segments = run(app, "a")[2]
    assert not (segments["zone"] & segments["liver"]).any()
    submit(app, "a", segments, truth.affine)
    assert are_equal(saved(app, "a"), whole)
    app.datastore().save_label("a", str(layered), "final", {"label_info": listed})
    assert are_equal(saved(app, "a"), whole)


def test_submit_leaves_a_linked_data_set_alone(start, tmp_path):
    (truth,) = scans(tmp_path / "scans", {"a": 0}, small_case).values()
    original = save_nifti(truth.voxels, truth.affine, tmp_path / "labelsTr/a.nii.gz")
    (tmp_path / "scans/labels/final").mkdir(parents=True)
    (tmp_path / "scans/labels/final/a.nii.gz").symlink_to(original)
    app = start("s_mlp", tmp_path / "scans", NAMES)
    submit(app, "a", {"spleen": truth["spleen"]}, truth.affine)
    assert saved(app, "a").names == {1: "spleen"} and np.array_equal(formats.read_labels(original).voxels, truth.voxels)


def test_peoples_labels_on_a_pacs_are_saved_labels(start, own, orthanc, tmp_path, monkeypatch):
    from slicewise_data.dicom.pacs import Pacs

    drawn = {}
    for seed, kind, maker in ((1, "rtstruct", "a planning system"), (2, "seg", "a viewer"), (3, "seg", "slicewise")):
        image, drawn[seed] = small_case(seed)
        write_annotated(tmp_path / f"more/{seed}", image, drawn[seed], seed, kind)
        annotation = pydicom.dcmread(tmp_path / f"more/{seed}/{kind}")
        annotation.Manufacturer = maker
        annotation.save_as(tmp_path / f"more/{seed}/labels.dcm")
    orthanc.upload(tmp_path / "more")
    fetched, fetch = [], Pacs.fetch
    monkeypatch.setattr(Pacs, "fetch", lambda *given: fetched.append(given[1]) or fetch(*given))

    store = start(own, orthanc.url).datastore()
    labelled = {store.patient_of(image): image for image in store.get_labeled_images()}
    assert sorted(labelled) == ["P0001", "P0002"] and len(store.get_unlabeled_images()) == 4
    assert [info.patient_id for info in fetched if info.modality == "CT"] in (["P0001", "P0002"], ["P0002", "P0001"])
    for seed in (1, 2):
        labels = store.read(labelled[f"P000{seed}"])[1]
        assert all(np.array_equal(labels[name], drawn[seed][name]) for name in NAMES)

    fetched.clear()
    assert len(start(own, orthanc.url).datastore().get_labeled_images()) == 2 and not fetched
    for series in orthanc.get("series?expand"):
        if series["MainDicomTags"]["Modality"] == "RTSTRUCT":
            requests.delete(f"{orthanc.root}/series/{series['ID']}", auth=orthanc.credentials).raise_for_status()
    assert start(own, orthanc.url).datastore().get_labeled_images() == [labelled["P0002"]]


def test_train_takes_scribbles_from_slicer_and_the_scans_without_a_label(start, own, tmp_path, monkeypatch):
    truth = scans(tmp_path / "scans", {"a": 40, "b": 41, "bare": 42}, small_case)
    app, jobs = start(own, tmp_path / "scans"), []
    for name in "ab":
        strokes = scribbled(truth[name].voxels, 9, margin=3)
        segments = np.select([strokes == 9, strokes == 0], [0, 5], strokes.astype(int)).astype(np.uint8)
        drawn = Structures(segments, truth[name].affine, phantom.LABELS | {5: "background"})
        formats.write_labels(drawn, tmp_path / "upload.seg.nrrd")
        app.datastore().save_label(name, str(tmp_path / "upload.seg.nrrd"), "final", {})
    monkeypatch.setattr("slicewise.training.job.TrainingJob.run", lambda job: jobs.append(job))
    app.train({"model": "organs"})
    (bare,), learnt = jobs[0].dataset.unlabelled, {case.name: case for case in jobs[0].dataset.cases}
    assert (bare.name, bare.read().shape) == ("bare", SMALL)
    assert np.array_equal(learnt["b"].read(None)[1].ignored, strokes == 9)
