"""Unlabelled scans, learning from the validation cases, cross-validation, and what a model has seen."""

import shutil

import numpy as np
import pytest
from ignite.engine import Events
from support import reoriented, rows, save_nifti, small_case, write_study
from support import slicewise as command
from training_support import TINY_NETWORK, Watch, same_weights, scores, train_tiny

import slicewise
from slicewise.store.bundle import Bundle
from slicewise.store.seen import Seen
from slicewise.training import sampling, slabs
from slicewise.training.job import TrainingJob
from slicewise.training.validation import Scores
from slicewise_data import formats
from slicewise_data.core.errors import InputError
from slicewise_data.core.files import write_json
from slicewise_data.datasets import open_dataset, phantom
from slicewise_data.datasets.fingerprint import scan_digest
from slicewise_data.datasets.splits import split
from slicewise_data.datasets.survey import survey


def labelled(root, cases):
    for name, (image, labels) in cases.items():
        phantom.write_case(root, "Tr", name, image, labels)
    write_json(root / "dataset.json", {"labels": phantom.LABELS})
    return root


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Four scans of three patients."""
    names = ["ann_scan1", "ann_scan2", "bob", "cy"]
    return labelled(tmp_path_factory.mktemp("small"), {name: small_case(seed) for seed, name in enumerate(names)})


def use_of(model, image):
    return Seen.of_bundles([Bundle(model)]).use_of(scan_digest(image))


@pytest.mark.parametrize("gains", [True, False])
def test_confident_unlabelled_scans_are_learnt_from_while_validation_gains(gains, model, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "slicewise")
    root = labelled(tmp_path / "data", {name: phantom.abdomen(seed) for name, seed in (("a", 60), ("b", 61))})
    bare, copy = phantom.abdomen(62)[0], phantom.abdomen(60)[0]
    save_nifti(bare.voxels[0], bare.affine, root / "imagesTr/bare.nii.gz")
    write_study(tmp_path / "more/study", 63)
    save_nifti(copy.voxels[0], copy.affine, tmp_path / "more/copy.nii")
    noise = np.random.default_rng(0).integers(-1000, 1000, bare.shape, np.int16)
    save_nifti(noise, bare.affine, tmp_path / "more/noise.nii")
    (tmp_path / "more/damaged.nii").write_bytes(b"no image")
    # A few steps change the real score by chance.
    trial = iter([[0.8], [0.9 if gains else 0.7], [0.8]])
    monkeypatch.setattr(Scores, "by_case", lambda *_: next(trial))
    watch = Watch(Events.ITERATION_COMPLETED, lambda engine: guessed_cases(engine.loader.dataset))
    options = {"steps": 10, "batch_size": 2, "learning_rate": 1e-5, "config": {"train#handlers": [watch]}}
    out = slicewise.train("s_mlp", root, tmp_path / "m", finetune=str(model), unlabelled=tmp_path / "more", **options)

    assert [len(cases) for cases in watch.seen[1::4]] == [0, 2, 2 * gains]
    assert all(words in caplog.text for words in ("copy of a labelled", "In noise.nii: left out", "In damaged.nii"))
    assert scores(out)["unlabelled_scans"] == 2 * gains and ("dropped them" in caplog.text) != gains
    assert use_of(out, bare) == ("training" if gains else None)
    # What the first model had seen carries over, and no path goes into the bundle.
    assert use_of(out, phantom.abdomen(0)[0])
    assert str(tmp_path) not in (out / "configs/train.json").read_text()
    for case in watch.seen[5]:
        assert set(np.unique(case.array("classes"))) >= {0, 1, 2, 3, 4}


def guessed_cases(patches):
    return {case for holders in patches._holders.values() for case, *_ in holders if case.is_guessed}


def test_a_missing_or_empty_unlabelled_input_is_refused(small, tmp_path):
    (tmp_path / "empty").mkdir()
    training = ["train", "s_mlp", "--dataset_dir", small, "--output_dir", tmp_path / "m", "--unlabelled"]
    command(*training, tmp_path / "nowhere").refused("nowhere does not exist")
    command(*training, tmp_path / "empty").refused("no scan", status=1)


def test_a_table_may_leave_labels_empty_but_not_those_of_its_test_cases(small, tmp_path):
    lines = [f"{small}/imagesTr/{name}.nii.gz,," for name in ("bob", "cy")]
    pair = f"{small}/imagesTr/ann_scan1.nii.gz,{small}/labelsTr/ann_scan1.nii.gz,"
    (tmp_path / "pairs.csv").write_text("\n".join(["image,label,split", pair, lines[0], lines[1] + "validation"]))
    dataset = open_dataset(tmp_path / "pairs.csv")
    assert [scan.name for scan in dataset.unlabelled] == ["bob"] and [case for case, _ in dataset.problems] == ["cy"]


def test_validation_cases_join_once_scored_and_the_run_resumes_past_that(small, tmp_path, monkeypatch):
    def stop(engine):
        if engine.steps == 7:
            raise KeyboardInterrupt

    monkeypatch.setattr("slicewise.training.resume._SECONDS_BETWEEN", 0)
    options = {"steps": 8, "all_cases": True}
    whole = train_tiny(small, tmp_path / "whole", **options)
    facts = scores(whole)
    assert (facts["training_cases"], facts["validation_joined_at"]) == (4, 0.5)
    assert "50% of the way" in (whole / "docs/README.md").read_text()
    assert all(use_of(whole, small_case(seed)[0]) == "training" for seed in range(4))
    assert not same_weights(whole, train_tiny(small, tmp_path / "held", steps=8))

    watch = Watch(Events.ITERATION_COMPLETED, stop)
    with pytest.raises(KeyboardInterrupt):
        train_tiny(small, tmp_path / "killed", {"train#handlers": [watch]}, **options)
    watch.look = lambda engine: engine.steps
    resumed = train_tiny(small, tmp_path / "killed", {"train#handlers": [watch]}, **options)
    assert watch.seen[-3:] == [None, 7, 8] and same_weights(whole, resumed) and scores(resumed)["dice"] == facts["dice"]

    assert "validation_joined_at" not in scores(train_tiny(small, tmp_path / "fold", fold=0, folds=2, **options))


def test_evaluate_knows_training_scans_under_any_name_and_orientation(model, dataset, tmp_path):
    training = split(open_dataset(dataset).cases)[0][0]
    image, labels = training.read(None)
    for part, array in (("images", image.voxels[0].astype(np.float32)), ("labels", labels.voxels)):
        save_nifti(*reoriented(array, image.affine, [1, 0, 2], [0, 1, 1]), tmp_path / f"data/{part}/renamed.nii")
    alone = slicewise.evaluate(model, tmp_path / "data", tmp_path / "alone")
    assert "not a test" in repr(alone) and {row["seen_in"] for row in alone} == {"training"}

    for part in ("images", "labels"):
        shutil.copy(dataset / f"{part}Ts/unseen_20.nii.gz", tmp_path / "data" / part)
    mixed = slicewise.evaluate(model, tmp_path / "data", tmp_path / "mixed")
    unseen = [row["dice"] for row in mixed.scores if not row["seen_in"]]
    assert [row["dice"] for row in mixed] == pytest.approx(unseen) and "trained on them: renamed" in repr(mixed)
    assert training.name not in (model / "configs/seen.json").read_text()


@pytest.mark.parametrize(("options", "is_stronger"), [({}, True), ({"rotation": 11}, False)])
def test_a_handful_of_cases_is_augmented_more_later_on_unless_the_user_chose(
    options, is_stronger, small, tmp_path, monkeypatch
):
    def patches(name):
        watch = Watch(Events.ITERATION_COMPLETED, lambda engine: engine.state.output[0]["image"].numpy())
        train_tiny(small, tmp_path / name, {"train#handlers": [watch]}, steps=4, **options)
        return watch.seen

    usual = patches("usual")
    monkeypatch.setattr(sampling, "_BATCHES_TO_MEMORISE", 2)
    assert list(map(np.array_equal, usual, patches("sooner"), strict=True)) == [True, True] + 2 * [not is_stronger]


def test_crossvalidate_scores_each_case_with_the_model_that_never_saw_it(small, tmp_path):
    options = {"steps": 2, "batch_size": 2, "network": TINY_NETWORK, "plan": {"patch_size": [32, 32]}}
    result = slicewise.crossvalidate("s_mlp", small, tmp_path, folds=3, **options)
    folds = {row["case"]: int(row["fold"]) for row in rows(tmp_path / "folds.csv")}
    assert folds["ann_scan1"] == folds["ann_scan2"] and sorted(set(folds.values())) == [0, 1, 2]
    for case in open_dataset(small).cases:
        uses = [use_of(model, case.read(None)[0]) for model in result.models]
        assert [use is None for use in uses] == [number == folds[case.name] for number in range(3)]
    table = result.to_dataframe()
    assert list(table.structure) == list(phantom.LABELS.values()) and set(table.cases) == {4}
    assert (table.dice_low <= table.dice_high).all() and not any(row["seen_in"] for row in result.scores)
    assert "3 folds by patient" in repr(result) and len(rows(tmp_path / "summary.csv")) == 4
    ensemble = slicewise.load(result.models, min_confidence=0)
    assert ensemble.segment(small_case(9)[0]).shape == small_case(9)[0].shape

    again = ["crossvalidate", "s_mlp", "--dataset_dir", small, "--output_dir", tmp_path]
    command(*again, "--folds", 3).refused("already holds a trained model")
    command(*again).refused("3 labelled patient(s) are too few for 5 folds")
    command(*again, "--fold", 1).refused("every fold")


def test_crossvalidate_shares_its_minutes_among_the_folds(small, tmp_path, monkeypatch):
    def note_share(job):
        shares.append(job.minutes)
        run(job)

    shares, run = [], TrainingJob.run
    monkeypatch.setattr(TrainingJob, "run", note_share)
    options = {"folds": 3, "steps": 2, "batch_size": 2, "network": TINY_NETWORK, "plan": {"patch_size": [32, 32]}}
    slicewise.crossvalidate("s_mlp", small, tmp_path / "ample", minutes=600, **options)
    # Two steps use next to none of a fold's share, which then goes to the later folds.
    assert shares == pytest.approx([176, 300, 600], rel=0.05) and shares[-1] < 600
    with pytest.raises(InputError, match="too few for 3 folds"):
        slicewise.crossvalidate("s_mlp", small, tmp_path / "scant", minutes=0.01, **options)


def test_compare_holds_out_the_data_sets_own_validation_cases(small, tmp_path, monkeypatch):
    def refuse(job):
        held_out.append([case.name for case in job.split(job.surveyed)[1]])
        raise InputError("not today")

    held_out, parts = [], {"ann_scan1": "train", "bob": "validation", "cy": "validation"}
    lines = [f"{small}/imagesTr/{name}.nii.gz,{small}/labelsTr/{name}.nii.gz,{part}" for name, part in parts.items()]
    (tmp_path / "pairs.csv").write_text("\n".join(["image,label,split", *lines]))
    monkeypatch.setattr("slicewise.training.job.TrainingJob.run", refuse)
    result = command("compare", "--dataset_dir", tmp_path / "pairs.csv", "--output_dir", tmp_path / "out")
    assert held_out == 5 * [["bob", "cy"]] and "no network could be trained: not today" in result.err


def test_the_slab_of_a_long_scan_keeps_its_place_and_its_labels(tmp_path, monkeypatch):
    image, labels = phantom.abdomen(0)
    dataset = open_dataset(labelled(tmp_path / "data", {"a": (image, labels)}))
    monkeypatch.setattr(slabs, "MOST_VOXELS", 72 * 72 * 24)
    slab, drawn = slabs.slab_of(dataset.cases[0], survey(dataset), tmp_path).read(None)
    start = round(np.linalg.solve(image.affine, slab.affine)[2, 3])
    assert np.array_equal(slab.voxels, image.voxels[..., start : start + 24])
    assert np.count_nonzero(drawn.voxels) > 0.95 * np.count_nonzero(labels.voxels)


def test_the_model_to_beat_is_scored_on_names_that_only_the_new_data_joins(model, tmp_path, caplog):
    from slicewise.commands.train import trainer_for

    caplog.set_level("INFO", "slicewise")
    root = labelled(tmp_path / "data", {name: phantom.abdomen(seed) for name, seed in (("a", 60), ("b", 61))})
    write_json(root / "dataset.json", {"labels": {1: "big one", 2: "spleen", 3: "right_kidney", 4: "left_kidney"}})
    (tmp_path / "structures.csv").write_text("name,aliases\nliver,big one\n")
    options = {"steps": 2, "batch_size": 2, "network": TINY_NETWORK, "structures": tmp_path / "structures.csv"}
    for case in "ab":
        labels = phantom.abdomen(60 + (case == "b"))[1]
        named = labels.renumbered({1: 1}, {1: "big one"})
        (root / f"labelsTr/{case}.nii.gz").unlink()
        formats.write_labels(named, root / f"labelsTr/{case}.seg.nrrd")
    job = trainer_for("s_mlp", root, tmp_path / "new", **options).job()
    job.to_beat = Bundle(shutil.copytree(model, tmp_path / "old"))
    job.to_beat.scores_file.unlink()
    job.run()
    assert "Kept the current model: its Dice is 0.9" in caplog.text and not (tmp_path / "new").exists()
