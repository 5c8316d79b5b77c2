"""Training and segmenting on an NVIDIA card. Without one these are skipped, in CI too."""

import numpy as np
import pytest
import torch
from support import ARCHITECTURES, dice, slicewise
from training_support import scores, train_tiny, weights, write_small

import slicewise as api
from slicewise.inference.torch_runtime import TorchPredictor, load_network
from slicewise.store.bundle import Bundle
from slicewise_data.datasets import phantom

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no NVIDIA card")


@pytest.mark.parametrize("template", ARCHITECTURES)
def test_each_network_trains_on_the_card_and_gives_the_cpus_probabilities(template, dataset, tmp_path):
    options = ["--steps", 200, "--pretrained", "false", "--plan", "patch_size=[64,64]"]
    slicewise("train", template, "--dataset_dir", dataset, "--output_dir", tmp_path / "m", *options).succeeded()
    assert scores(tmp_path / "m")["device"] == "cuda"
    assert all(tensor.is_cpu for tensor in weights(tmp_path / "m").values())
    image, labels = phantom.abdomen(20)
    quick, exact = (api.load(tmp_path / "m", precision=name).segment(image) for name in ("auto", "float32"))
    assert dice(quick["liver"], labels["liver"]) > 0.85 and dice(quick.voxels > 0, exact.voxels > 0) > 0.99

    bundle = Bundle.find(tmp_path / "m")
    tiles = np.random.default_rng(0).standard_normal((4, bundle.plan().in_channels, 64, 64), np.float32)
    on_cpu, on_card = (
        TorchPredictor(load_network(bundle), bundle.plan(), torch.device(name), torch.float32)(tiles)
        for name in ("cpu", "cuda")
    )
    assert np.abs(on_cpu - on_card).mean() < 1e-5


def test_fused_sgd_in_float16_survives_the_steps_that_overflow(tmp_path):
    huge = {"loss": "$lambda logits, label: 1e3 * logits.square().mean()"}
    options = {"precision": "float16", "optimizer": "sgd", "learning_rate": 1e-6, "steps": 30}
    train_tiny(write_small(tmp_path / "data"), tmp_path / "m", huge, **options)
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "m").values())


def test_running_out_of_the_cards_memory_gets_advice(tmp_path):
    greedy = {"loss": "$lambda logits, _: logits.new_empty(2**42)"}
    with pytest.raises(api.SlicewiseError, match="ran out of memory; halve batch_size"):
        train_tiny(write_small(tmp_path / "data"), tmp_path / "m", greedy)
