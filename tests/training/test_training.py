import os
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from monai.losses import DiceCELoss, DiceLoss
from support import ARCHITECTURES, BRIEF, python, save_nifti, slicewise, voxels
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_support import same_weights, scores, train, train_tiny, weights, write_small

from slicewise.commands.train import configured_trainer
from slicewise.store.bundle import Bundle
from slicewise.training.losses import LayeredLoss, SegmentationLoss
from slicewise.training.optimizers import Muon, learning_rate
from slicewise.training.settings import Settings
from slicewise_data.datasets import phantom

TINY = ["--network", "widths=[8,8]"]
TWO_PROCESSES = """
import sys, torch, slicewise
from ignite.engine import Events

class SaveEachRank:
    def attach(self, engine):
        engine.add_event_handler(Events.COMPLETED, self.save)

    def save(self, engine):
        seen = {"image": engine.state.output[0]["image"], "weights": list(engine.network.parameters())}
        torch.save(seen, f"{engine.state.rank}.pt")

options = {"steps": 9, "epoch_steps": 3, "batch_size": 2, "plan": {"patch_size": [32, 32]}}
options["network"] = {"widths": [8, 8]}
slicewise.train("s_mlp", sys.argv[1], "two", config={"train#handlers": [SaveEachRank()]}, **options)
"""


@pytest.fixture
def small(tmp_path):
    return write_small(tmp_path / "data")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    train(write_small(folder / "data"), folder / "m", *TINY, "--precision", "float32", "--steps", 3).succeeded()
    return folder / "m"


def test_bundle_is_complete_and_fit_to_share(model, dataset):
    files = sorted(path.relative_to(model).as_posix() for path in model.rglob("*") if path.is_file())
    configs = [f"configs/{name}.json" for name in ("evaluate", "inference", "metadata", "plan", "seen", "train")]
    assert files == ["LICENSE", *configs, "docs/README.md", "docs/scores.json", "models/model.pt"]
    for name in files:
        assert not any(secret.encode() in (model / name).read_bytes() for secret in (str(model.parent), "phantom_0"))
    assert (
        f"| 3 | right_kidney | {scores(model)['dice']['right_kidney']:.3f} |" in (model / "docs/README.md").read_text()
    )
    curves = EventAccumulator(str(next(model.with_name("model.work").glob("tensorboard/*")))).Reload()
    assert curves.Scalars("train/loss")[-1].value < curves.Scalars("train/loss")[0].value and curves.Tags()["images"]


def test_two_cases_are_enough_and_label_values_are_kept(small, tmp_path):
    result = train(
        small, tmp_path / "my model", "--steps", 25, "--batch_size", 8, "--network", "widths=[24,24]"
    ).succeeded()
    assert f"slicewise segment '{tmp_path}/my model'" in result.out
    slicewise(
        "segment", tmp_path / "my model", small / "images", "--output_dir", tmp_path / "out", "--min_confidence", 0
    ).succeeded()
    assert {0, 100} <= set(np.unique(voxels(tmp_path / "out/1.nii.gz"))) <= {0, 100, 200, 300, 400}


def test_nothing_is_overwritten_unasked(small, tmp_path):
    train(small, tmp_path / "m").succeeded()
    first = shutil.copytree(tmp_path / "m", tmp_path / "first")
    train(small, tmp_path / "m", "--seed", 1).refused("already holds a trained model")
    train(small, tmp_path / "m", "--seed", 1, "--overwrite").succeeded()
    assert same_weights(first, tmp_path / "m.work/previous") and not same_weights(first, tmp_path / "m")
    (tmp_path / "project/docs").mkdir(parents=True)
    train(small, tmp_path / "project", "--overwrite").refused("its own docs")
    train(small, Bundle.find("s_mlp").root, "--overwrite").refused("read-only")


def test_cache_is_reused_until_the_data_or_plan_changes(small, tmp_path):
    def entries(*options):
        train(small, tmp_path / "m", "--overwrite", *options).succeeded()
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "m.work/cache").glob("*/image.npy")}

    first = entries()
    assert first == entries("--seed", 3)
    assert not first.keys() & entries("--plan", "window=bone").keys()
    for path in (small / "labels").iterdir():
        path.write_bytes(path.read_bytes())
    assert len(last := entries()) == 1 and not first.keys() & last.keys()


@pytest.mark.parametrize(
    "setting",
    [
        *(
            "dice_weight=2",
            "boundary_weight=0.1",
            "accumulation=2",
            "precision=bfloat16",
            "precision=float16",
            "optimizer=sgd",
        ),
        *("schedule=cosine", "scale=[0.8,1.2]", "rotation=90", "brightness=0.5", "foreground=0", "weight_decay=0.5"),
        *("beta2=0.5", "priors=false"),
    ],
)
def test_each_setting_changes_what_is_learnt(small, plain, tmp_path, setting):
    train(small, tmp_path / "set", *TINY, "--precision", "float32", "--steps", 3, f"--{setting}").succeeded()
    assert not same_weights(plain, tmp_path / "set")
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "set").values())


def test_the_same_settings_learn_the_same(small, plain, tmp_path):
    train(small, tmp_path / "m", *TINY, "--precision", "float32", "--steps", 3).succeeded()
    assert same_weights(plain, tmp_path / "m")


def test_gradient_checkpointing_changes_no_weight_or_running_statistic(small, tmp_path):
    train(small, tmp_path / "plain").succeeded()
    train(small, tmp_path / "saving", "--checkpointing", "true").succeeded()
    assert any(key.endswith("running_mean") for key in weights(tmp_path / "plain"))
    assert same_weights(tmp_path / "plain", tmp_path / "saving")


@pytest.mark.parametrize("template", ARCHITECTURES)
def test_paper_recipes_run(template, small, tmp_path):
    smaller = ["--plan", "slice_size=[32,32]", *(["--network", "backbone=resnet18"] * (template == "cdca_deeplab"))]
    train(small, tmp_path / "m", "--recipe", "paper", "--fold", "null", *smaller, template=template).succeeded()
    assert Bundle(tmp_path / "m").plan().neighbours == 0 and Bundle(tmp_path / "m").config("train")["recipe"] == "paper"


def test_published_schedules():
    recipes = {
        name: Settings(**Bundle.find(name).config("train")["recipes"]["paper"]["settings"]) for name in ARCHITECTURES
    }

    def rate(name, progress):
        return learning_rate(recipes[name], progress, recipes[name].learning_rate)

    assert rate("acsnet", 30 / 150) == pytest.approx(1e-3 * (1 - (30 / 150) ** 0.9))
    assert rate("cdca_deeplab", 0.5) == pytest.approx(0.0014 * 0.5**0.9)
    assert [rate("swin_unet", at) for at in (0, 10 / 150, 1)] == pytest.approx([1e-6, 5e-4, 1e-6], rel=1e-2)
    assert not any(recipe.priors for recipe in recipes.values()) and recipes["swin_unet"].beta2 == 0.999


@pytest.mark.parametrize(
    "loss",
    [
        SegmentationLoss(),
        DiceCELoss(to_onehot_y=True, softmax=True),
        DiceLoss(softmax=True),
        torch.nn.CrossEntropyLoss(),
    ],
)
def test_no_loss_punishes_an_undrawn_structure_or_an_ignored_voxel(loss):
    label, logits = torch.zeros(1, 1, 4, 4, dtype=torch.uint8), torch.zeros(1, 3, 4, 4)
    logits[:, 2] = 40
    undrawn, drawn = torch.tensor([[False, False, True]]), torch.zeros(1, 3, dtype=torch.bool)
    layered = LayeredLoss(loss, [slice(0, 3)], side_weight=1)
    assert layered([logits], label, undrawn) < 1e-3
    assert layered([logits], label, drawn) > 0.5
    assert layered([logits], label + 255, drawn) < 1e-6
    with_side = layered([logits, logits[..., :2, :2]], label, drawn)
    assert torch.isclose(with_side, 2 * layered([logits], label, drawn), rtol=1e-3)


def test_killed_run_resumes_to_the_same_weights(small, tmp_path):
    options = ["--steps", "50", "--epoch_steps", "25", *TINY]
    command = [sys.executable, "-m", "slicewise", "train", "s_mlp", "--dataset_dir", small, *BRIEF, *options]
    process = subprocess.Popen([*command, "--output_dir", tmp_path / "killed"])
    while not (tmp_path / "killed.work/checkpoint.pt").exists() and process.poll() is None:
        time.sleep(0.02)
    process.kill()
    assert process.wait() != 0 and not (tmp_path / "killed").exists()
    assert "Resuming at step" in train(small, tmp_path / "killed", *options).succeeded().out
    train(small, tmp_path / "calm", *options).succeeded()
    assert same_weights(tmp_path / "killed", tmp_path / "calm")


def test_diverging_loss_stops_with_advice_and_keeps_the_best_weights(small, tmp_path):
    options = ["--steps", 300, "--epoch_steps", 5, "--optimizer", "sgd", "--warmup", 0.9, "--learning_rate", 300]
    train(small, tmp_path / "m", *options).refused("diverged", "best weights", "learning_rate", status=1)
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "m").values())


def test_early_stopping(small, tmp_path):
    train(
        small, tmp_path / "m", "--steps", 200, "--epoch_steps", 5, "--patience", 1, "--learning_rate", 1e-9, *TINY
    ).succeeded()
    assert scores(tmp_path / "m")["steps"] < 100


def test_time_limit_bounds_the_whole_call_and_is_used(small, tmp_path):
    # As if 48 seconds of the minute had passed already.
    began = time.monotonic() - 48
    train_tiny(small, tmp_path / "m", minutes=1, steps=10**7, began=began)
    assert 52 < time.monotonic() - began < 60 and scores(tmp_path / "m")["steps"] > 0


def test_a_command_called_in_an_old_process_has_all_its_minutes(small, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.Process.create_time", lambda _: time.time() - 3600)
    train(small, tmp_path / "m", "--minutes", 10, *TINY).succeeded()


def test_fine_tuning_keeps_what_was_learnt_under_new_labels(model, dataset, tmp_path):
    options = [
        "--finetune",
        model,
        "--structures",
        "liver,left_kidney,right_kidney",
        "--steps",
        2,
        "--learning_rate",
        1e-6,
    ]
    slicewise("train", "s_mlp", "--dataset_dir", dataset, "--output_dir", tmp_path / "m", *options).succeeded()
    assert Bundle(tmp_path / "m").plan().labels == {1: "liver", 3: "right_kidney", 4: "left_kidney"}
    assert scores(tmp_path / "m")["mean_dice"] > 0.6
    train(dataset, tmp_path / "other", "--finetune", model, template="acsnet").refused("SMLP")


def test_two_processes_exchange_gradients_and_write_one_model(small, tmp_path):
    (tmp_path / "run.py").write_text(TWO_PROCESSES)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master_addr=127.0.0.1", f"--master_port={probe.getsockname()[1]}"]
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", *address, tmp_path / "run.py"]
    python(*launcher, small, cwd=tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=200).succeeded()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert not torch.equal(first["image"], second["image"])
    assert all(torch.equal(one, other) for one, other in zip(first["weights"], second["weights"], strict=True))
    assert scores(tmp_path / "two")["steps"] == 9 and not (tmp_path / "two.work/previous").exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(24, 3, 3, 8), (40, 12), (12, 20)])
def test_muon_evens_out_a_gradient_of_any_size_and_never_overshoots(shape, dtype):
    gradient = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weights = [torch.zeros(shape) for _ in range(42)]
    for exponent, weight in enumerate(weights):
        weight.grad = gradient * 10.0 ** (2 - exponent)
    optimizer = Muon(weights, 0.0, dtype)
    optimizer.param_groups[0]["lr"] = 1 / (0.3 * max(gradient.flatten(1).shape) ** 0.5)
    optimizer.step()
    singular_values = torch.linalg.svdvals(torch.stack(weights).flatten(2))
    assert singular_values.max() < 1.3 and singular_values[:10].min() > 0.6
    assert (weights[0] * gradient).sum() < 0


def test_a_misnumbered_label_does_not_cost_the_model_that_learns_in_place(model, dataset, tmp_path):
    own = shutil.copytree(model, tmp_path / "model")
    labels = phantom.abdomen(20)[1]
    # Each organ has the value of one on the other side, so that the old and the new model both score 0.
    save_nifti(np.array([0, 2, 1, 4, 3], np.uint8)[labels.voxels], labels.affine, tmp_path / "swapped.nii.gz")
    trainer = configured_trainer(own, None, own)
    trainer.output_dir, trainer.settings = None, {"steps": 2}
    trainer.dataset.data = [{role: dataset / f"{role}sTr/phantom_000.nii.gz" for role in ("image", "label")}]
    trainer.validation.data = [{"image": dataset / "imagesTs/unseen_20.nii.gz", "label": tmp_path / "swapped.nii.gz"}]
    trainer.run()
    assert (own / "models/model.pt").read_bytes() == (model / "models/model.pt").read_bytes()
