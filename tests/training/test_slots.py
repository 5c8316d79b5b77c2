"""What train.json names is what runs: each slot takes a stock part, and shows its effect."""

import json
import re
import shutil
from pathlib import Path

import monai
import pytest
import torch
from ignite.engine import Events
from monai.bundle import ConfigWorkflow
from support import slicewise, voxels
from training_support import TINY_NETWORK, Watch, same_weights, scores, train, train_tiny, weights, write_small

from slicewise.store.bundle import Bundle
from slicewise_data.core.errors import UsageError

UNET = {"_target_": "UNet", "channels": [4, 8, 8], "strides": [2, 2], "num_res_units": 1}
SGD = {"_target_": "torch.optim.SGD", "params": "$@network.parameters()", "lr": 0.1}
STEP_LR = {"_target_": "torch.optim.lr_scheduler.StepLR", "optimizer": "@optimizer", "step_size": 1, "gamma": 0.5}
SCHEDULER = {"_target_": "LrScheduleHandler", "lr_scheduler": STEP_LR, "epoch_level": False}
PRED_AND_LABEL = "$monai.handlers.from_engine(['pred', 'label'])"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_small(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def plain(small, tmp_path_factory):
    return train_tiny(small, tmp_path_factory.mktemp("plain") / "m")


def each_step(look):
    return Watch(Events.ITERATION_COMPLETED, look)


def test_stock_loss_is_the_one_that_is_minimised_and_stays_in_the_bundle(small, plain, tmp_path):
    loss = {"_target_": "DiceFocalLoss", "to_onehot_y": True, "softmax": True}
    watch = each_step(lambda engine: engine.state.output)
    train_tiny(small, tmp_path / "m", {"loss": loss, "train#handlers": [watch]})
    pred, label = (torch.stack([patch[key] for patch in watch.seen[0]]) for key in ("pred", "label"))
    expected = monai.losses.DiceFocalLoss(to_onehot_y=True, softmax=True)(pred, label)
    assert watch.seen[0][0]["loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert Bundle(tmp_path / "m").config("train")["loss"] == loss
    train_tiny(small, tmp_path / "again", template=tmp_path / "m")
    assert same_weights(tmp_path / "m", tmp_path / "again") and not same_weights(plain, tmp_path / "m")


def test_stock_optimiser_steps_at_its_own_rate_under_our_schedule(small, tmp_path):
    def predicted(engine):
        bias = engine.network.head.bias
        return bias.detach().clone(), bias.grad.clone()

    before = Watch(monai.engines.IterationEvents.BACKWARD_COMPLETED, predicted)
    train_tiny(small, tmp_path / "m", {"optimizer": SGD, "train#handlers": [before]}, warmup=0)
    (start, gradient), (after, _) = before.seen
    assert torch.allclose(after, start - 0.1 * 0.75**0.9 * gradient, atol=1e-6) and gradient.abs().max() > 1e-3


@pytest.mark.parametrize(("optimizer", "peak"), [({}, 0.01), ({"optimizer": SGD}, 0.1)])
def test_a_schedule_handler_replaces_our_schedule(optimizer, peak, small, tmp_path):
    rates = each_step(lambda engine: engine.optimizer.param_groups[0]["lr"])
    train_tiny(small, tmp_path / "m", {**optimizer, "train#handlers": [rates, SCHEDULER]}, steps=3)
    assert rates.seen == pytest.approx([peak, peak / 2, peak / 4])


def test_stock_transforms_change_the_patches_and_the_run_repeats(small, tmp_path):
    shift = {"_target_": "RandShiftIntensityd", "keys": "image", "offsets": [100, 200], "prob": 1}
    crop = {"_target_": "RandSpatialCropd", "keys": ["image", "label"], "roi_size": [20, 24]}
    for name in ("one", "other"):
        watch = each_step(lambda engine: engine.state.output[0])
        train_tiny(small, tmp_path / name, {"train#random_transforms": [shift, crop], "train#handlers": [watch]})
    assert all(patch["image"].min() > 90 and patch["pred"].shape[1:] == (20, 24) for patch in watch.seen)
    assert same_weights(tmp_path / "one", tmp_path / "other")


def test_stock_preprocessing_loader_and_inferer_run(small, tmp_path, caplog):
    sevens = {"_target_": "Lambdad", "keys": "image", "func": "$lambda image: 0 * image + 7"}
    sizes = []
    config = {
        "train#preprocessing": {"_target_": "Compose", "transforms": [sevens]},
        "train#dataloader": {"_target_": "DataLoader", "dataset": "@train#dataset", "batch_size": 3, "shuffle": True},
        "train#inferer": {"_target_": "SlidingWindowInferer", "roi_size": [16, 16], "sw_batch_size": 4},
    }
    hook = Watch(
        Events.STARTED,
        lambda engine: engine.network.stem.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape)),
    )
    watch = each_step(lambda engine: torch.stack([patch["image"] for patch in engine.state.output]))
    train_tiny(small, tmp_path / "m", config | {"train#handlers": [hook, watch]}, batch_size=None)
    assert len(watch.seen[0]) == 3 == scores(tmp_path / "m")["batch_size"] and (watch.seen[0] == 7).all()
    assert sizes[0][2:] == (16, 16)


def test_threads_cut_the_same_batches(small, plain, tmp_path):
    assert same_weights(plain, train_tiny(small, tmp_path / "m", {"train#dataloader#num_workers": 3}))


def test_stock_handlers_see_the_network_that_trains(small, tmp_path, capsys):
    saver = {"_target_": "CheckpointSaver", "save_dir": str(tmp_path), "save_dict": {"net": "@network"}}
    stats = {"_target_": "StatsHandler", "name": "watched", "tag_name": "train_loss"}
    overrides = {
        "dataset_dir": str(small),
        "output_dir": str(tmp_path / "m"),
        "network_def": {"_target_": "slicewise.networks.SMLP", **TINY_NETWORK},
        "settings": {"steps": 3, "batch_size": 2, "averaging": False},
        "train#handlers": [
            stats | {"output_transform": "$monai.handlers.from_engine(['loss'], first=True)"},
            saver | {"save_interval": 1},
        ],
        "validate#handlers": [saver | {"save_key_metric": True, "key_metric_filename": "best.pt"}],
    }
    workflow = ConfigWorkflow(str(Bundle.find("s_mlp").config_file("train")), **overrides)
    workflow.initialize()
    workflow.run()
    trained, saved = weights(tmp_path / "m"), [torch.load(tmp_path / name) for name in ("net_epoch=1.pt", "best.pt")]
    for state in (workflow.parser.get_parsed_content("network").state_dict(), *saved):
        assert all(torch.equal(state[key], trained[key]) for key in trained)
    assert capsys.readouterr().out.count("train_loss: ") == 3
    assert str(tmp_path) not in (tmp_path / "m/configs/train.json").read_text()


def test_stock_metrics_score_whole_cases_and_agree_with_ours(small, tmp_path):
    names = {"dice": "MeanDice", "iou": "MeanIoUHandler", "distance": "HausdorffDistance"}
    metrics = {
        name: {"_target_": target, "include_background": False, "output_transform": PRED_AND_LABEL}
        for name, target in names.items()
    }
    metrics["ours"] = {"_target_": "slicewise.training.evaluator.StructureDice"}
    watch = Watch(Events.COMPLETED, lambda engine: dict(engine.state.metrics))
    config = {"validate#key_metric": metrics, "validate#handlers": [watch]}
    train_tiny(small, tmp_path / "m", config, priors=False)
    (found,) = watch.seen
    assert 0 < found["iou"] < found["dice"] == pytest.approx(found["ours"]) and found["distance"] > 1


@pytest.mark.parametrize(("kind", "best"), [(monai.handlers.MeanDice, 1), (monai.handlers.HausdorffDistance, 0)])
def test_the_key_metric_chooses_the_weights(kind, best, small, tmp_path):
    biases = each_step(lambda engine: engine.network.head.bias.detach().clone())
    metric = kind(output_transform=monai.handlers.from_engine(["pred", "label"]))
    metric.compute = iter([0.1, 0.9, 0.5, 0.5]).__next__
    config = {"validate#key_metric": metric, "train#handlers": [biases]}
    train_tiny(small, tmp_path / "m", config, steps=3, epoch_steps=1, averaging=False)
    assert torch.equal(weights(tmp_path / "m")["head.bias"], biases.seen[best])


def test_monais_unet_trains_segments_and_fine_tunes(small, tmp_path):
    options = [f"--network={key}={json.dumps(value)}" for key, value in UNET.items()]
    train(small, tmp_path / "m", *options).succeeded()
    bundle = Bundle(tmp_path / "m")
    stock = monai.networks.nets.UNet(2, bundle.plan().in_channels, 5, [4, 8, 8], [2, 2], num_res_units=1)
    stock.load_state_dict(weights(bundle.root))
    slicewise(
        "segment", bundle.root, small / "images/1.nii", "--output_dir", tmp_path / "out", "--min_confidence", 0
    ).succeeded()
    assert voxels(tmp_path / "out/1.nii.gz").shape == voxels(small / "labels/1.nii").shape
    tuning = {"finetune": str(bundle.root), "structures": "label_300", "learning_rate": 1e-9, "network": None}
    old, new = weights(bundle.root), weights(train_tiny(small, tmp_path / "tuned", template=bundle.root, **tuning))
    last = "model.2.1.conv.unit0.conv.weight"
    assert torch.allclose(new[last], old[last][[0, 3]][:, [0, 3]], atol=1e-6)


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        ({"optimizer": SGD}, {"optimizer": "sgd"}, "settings#optimizer has no effect"),
        ({"optimizer#lr": 0.1}, {"learning_rate": 0.2}, "settings#learning_rate has no effect"),
        ({"los": {}}, {}, "did you mean 'loss'"),
        ({"optimizer": "sgd"}, {}, "settings#optimizer"),
        ({"loss": {"_target_": "DiceLoss"}}, {"dice_weight": 2}, "settings#dice_weight has no effect"),
        ({"loss": {"_target_": "DiceLos"}}, {}, "loss failed"),
        ({"train#random_transforms": []}, {"rotation": 5}, "settings#rotation has no effect"),
        ({"train#handlers": [SCHEDULER]}, {"schedule": "cosine"}, "settings#schedule has no effect"),
        (
            {"train#preprocessing": {"_target_": "Compose"}, "train#random_transforms": [{"_target_": "RandFlipd"}]},
            {},
            "train#random_transforms has no effect",
        ),
        ({"train#dataset": {"_target_": "Dataset", "data": []}}, {}, "train#dataset cannot be replaced"),
        ({"validate#dataset#data": [{"image": "a", "label": "b"}]}, {}, "validate#dataset#data has no effect"),
        ({"validate#key_metric": {"_target_": "DiceMetric"}}, {}, "validate#key_metric takes"),
        ({"initialize": ["$@network.eval()"]}, {}, "initialize cannot use @network"),
        ({}, {"network": UNET, "checkpointing": True}, "checkpointing has no effect"),
    ],
)
def test_what_cannot_take_effect_is_refused_by_name_before_any_work(config, options, words, small, tmp_path):
    with pytest.raises(UsageError, match=words):
        train_tiny(small, tmp_path / "m", config, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        ({}, {"network": UNET | {"spatial_dims": 3}}, "must be 2D"),
        ({}, {"network": {"_target_": "torch.nn.Conv2d", "kernel_size": 3}}, "the plan needs logits of the shape"),
        ({"network": {"_target_": "torch.nn.ReLU"}}, {}, "name the network in network_def"),
        (
            {
                "train#random_transforms": [
                    {"_target_": "RandRotated", "keys": ["image", "label"], "range_x": 1, "prob": 1}
                ]
            },
            {},
            "mode 'nearest'",
        ),
    ],
)
def test_a_part_that_does_not_fit_the_data_is_refused(config, options, words, small, tmp_path):
    with pytest.raises(UsageError, match=words):
        train_tiny(small, tmp_path / "m", config, **options)


def test_the_manuals_file_of_overrides_runs(small, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/training.md").read_text()
    (tmp_path / "own.json").write_text(re.findall(r"```json\n(.*?)```", manual, re.S)[0])
    monkeypatch.chdir(tmp_path)
    files = [str(Bundle.find("s_mlp").config_file("train")), "own.json"]
    brief = {"settings": {"steps": 2, "batch_size": 2}, "plan": {"patch_size": [32, 32], "planes": ["axial"]}}
    monai.bundle.run(config_file=files, dataset_dir=str(small), output_dir="m", **brief)
    kept = Bundle(tmp_path / "m").config("train")
    assert kept["optimizer"]["_target_"] == "torch.optim.AdamW" and len(kept["train"]["random_transforms"]) == 2
    assert list(Path("checkpoints").glob("*.pt")) and not kept["train"]["handlers"]


@pytest.mark.parametrize("stored", ["format_1", "format_2", "format_3"])
def test_a_stored_train_config_still_runs(stored, small, tmp_path):
    root = shutil.copytree(Path(__file__).parents[1] / "interfaces" / stored, tmp_path / "old")
    steps = each_step(lambda engine: engine.state.iteration)
    settings, plan = {"steps": 2, "batch_size": 2}, {"patch_size": [32, 32], "planes": ["axial"]}
    arguments = {"plan": plan, "dataset_dir": str(small), "output_dir": str(tmp_path / "m"), "settings": settings}
    monai.bundle.run(config_file=str(root / "configs/train.json"), **arguments, **{"train#handlers": [steps]})
    assert steps.seen == [1, 2] and scores(tmp_path / "m")["steps"] == 2
