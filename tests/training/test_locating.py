"""The coarse pass that locates the structures, and training in several streams."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ignite.engine import Events
from training_support import TINY_NETWORK, Watch, same_weights, train_tiny, write_small

from slicewise.commands.train import train
from slicewise.inference import segmenter
from slicewise.inference.locating import Located
from slicewise.inference.tiling import tiles_over
from slicewise.plan.plan import Plan
from slicewise.training import selection
from slicewise.training.cache import CachedCase
from slicewise.training.overviews import locates_well
from slicewise.training.streams import Streams
from slicewise_data.core.volume import Volume

PLAN = Plan(
    labels={1: "kidney"},
    modality="CT",
    channels=[{"window": (0, 100)}],
    window_range=(0, 1),
    patch_size=(32, 32),
    locating=(4, 4, 4),
)


class Threshold:
    """A network that calls whatever is bright a kidney, and counts its tiles."""

    tiles = 0

    def __call__(self, tiles):
        self.tiles += len(tiles)
        inside = ((tiles - 0.3) / 0.4).clip(0, 1)
        return np.concatenate([1 - inside, inside], axis=1)


def segmented(voxels, plan):
    network, volume = Threshold(), Volume(voxels, np.eye(4))
    prepared = segmenter.prepare(volume, [plan], any_size=True)
    return segmenter.predict(prepared, [segmenter.Member(plan, network)]).classes[0], network.tiles


@pytest.mark.parametrize("seed", range(6))
def test_locating_keeps_each_structure_whole_drops_specks_and_spares_most_tiles(seed):
    random, shape = np.random.default_rng(seed), (127, 113, 61)
    balls = np.zeros(shape, bool)
    for centre in random.uniform(0, shape, (2, 3)):
        balls |= np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) - centre, axis=-1) < random.uniform(9, 22)
    speckled = balls.copy()
    speckled[tuple(random.integers(shape, size=(30, 3)).T)] = True
    once, all_tiles = segmented(100.0 * speckled, PLAN.model_copy(update={"locating": None}))
    twice, tiles = segmented(100.0 * speckled, PLAN)
    assert np.array_equal(once, speckled) and twice[balls].all()
    assert np.count_nonzero(twice & ~balls) <= 5 and tiles < all_tiles / 3


@pytest.mark.parametrize(("radius", "is_kept"), [(7, False), (14, True)])
def test_no_tiles_are_spent_on_a_far_piece_that_the_clean_up_would_drop(radius, is_kept):
    places = np.moveaxis(np.indices((127, 113, 61)), 0, -1)
    main, other = np.linalg.norm(places - 30, axis=-1) < 20, np.linalg.norm(places - (100, 90, 30), axis=-1) < radius
    both, all_tiles = segmented(100.0 * (main | other), PLAN)
    found, tiles = segmented(100.0 * (main | other), PLAN.model_copy(update={"keep_largest": [1]}))
    assert np.array_equal(both, main | other)
    assert np.array_equal(found, both if is_kept else main) and (tiles == all_tiles) == is_kept


@pytest.mark.parametrize(("trace", "is_found"), [(0.4, True), (0.9, False)])
def test_only_a_sure_trace_elsewhere_holds_a_small_structure_back(trace, is_found):
    plan = PLAN.model_copy(update={"labels": {1: "kidney", 2: "adrenal"}, "keep_largest": [2]})

    def coarse(tiles):
        scores = np.zeros((len(tiles), 3, 32, 32), np.float32)
        scores[:, 2, 2, 2] = trace
        scores[:, 1, 20:, 20:] = 1
        scores[:, 0] = 1 - scores.sum(axis=1)
        return scores

    located = Located(np.zeros((8, 128, 128, 1), np.float16), (1, 1, 1), plan, coarse)
    fine = np.zeros((3, 128, 128), np.float32)
    fine[2] = 1
    assert located.wanted(slice(4, 5))[0, 100, 100] and not located.wanted(slice(4, 5))[0, 50, 50]
    assert (located.weighed(fine, 4)[2, 100, 100] > 0.5) == is_found
    assert located.keeps(2, np.array([[4, 100, 100], [4, 50, 50]])).tolist() == [is_found, False]


@pytest.mark.parametrize(("side", "tiles"), [(128, 1), (160, 1), (200, 4)])
def test_a_patient_a_little_too_large_for_one_coarse_tile_is_shrunk_into_it(side, tiles):
    image, network = np.zeros((4, side, side, 1), np.float16), Threshold()
    image[:, -30:, -30:] = 1
    wanted = Located(image, (1, 1, 1), PLAN, network).wanted(slice(0, 1))[0]
    assert network.tiles == tiles and wanted[-30:, -30:].all() and not wanted[:-45].any()


@given(st.integers(0, 1000), st.tuples(*2 * [st.integers(10, 200)]))
def test_tiles_cover_every_wanted_pixel(seed, shape):
    wanted, covered = np.random.default_rng(seed).random(shape) < 0.002, np.zeros(shape, bool)
    for (top, down), (left, across) in tiles_over(wanted, (32, 48)):
        assert (len(down), len(across)) == (32, 48)
        covered[max(top, 0) : top + 32, max(left, 0) : left + 48] = True
    assert covered[wanted].all()


def test_a_structure_too_small_to_locate_is_looked_for_everywhere():
    thread = np.zeros((127, 113, 20), bool)
    thread[40, 70] = True
    assert np.array_equal(segmented(100.0 * thread, PLAN)[0], thread)


@pytest.mark.parametrize("in_the_end", [True, False])
def test_the_weights_that_are_kept_decide_on_the_coarse_pass(in_the_end, tmp_path, monkeypatch):
    steps = Watch(Events.ITERATION_STARTED, lambda engine: None)
    monkeypatch.setattr(selection, "locates_well", lambda *_: (len(steps.seen) == 8) == in_the_end)
    options = {"steps": 8, "batch_size": 2, "network": TINY_NETWORK, "all_cases": True}
    plan = {"patch_size": [32, 32], "planes": ["axial"], "locating": [20, 20, 20]}
    train(
        "s_mlp",
        write_small(tmp_path / "data"),
        tmp_path / "m",
        config={"train#handlers": [steps]},
        plan=plan,
        **options,
    )
    assert bool(Plan.read(tmp_path / "m/configs/plan.json").locating) == in_the_end


def test_a_coarse_pass_that_would_cut_a_structure_short_is_not_kept(tmp_path):
    ball = np.linalg.norm(np.moveaxis(np.indices((24, 64, 64)), 0, -1) - 12, axis=-1) < 9
    tailed = ball.copy()
    tailed[:, 50, ::4] = True
    for name, drawn in {"ball": ball, "tailed": tailed}.items():
        points = np.argwhere(drawn)
        arrays = {"image": drawn[..., None].astype(np.float16), "spacing": np.ones(3)}
        (tmp_path / name).mkdir()
        for key, array in (arrays | {"points": np.insert(points, 0, 1, axis=1)}).items():
            np.save(tmp_path / name / f"{key}.npy", array)
        assert locates_well([CachedCase(tmp_path / name)], PLAN, Threshold()) == (name == "ball")
    whole, cut = CachedCase(tmp_path / "ball"), CachedCase(tmp_path / "tailed")
    assert not locates_well(4 * [cut] + 2 * [whole], PLAN, Threshold())
    assert locates_well(4 * [cut] + 14 * [whole], PLAN, Threshold())


def test_streams_give_the_gradients_of_their_batches_in_turn():
    torch.manual_seed(0)
    network, batches = torch.nn.Conv2d(1, 2, 3), list(torch.randn(4, 2, 1, 8, 8))

    def gradients(count):
        network.zero_grad()
        streams = Streams(network, count)
        with streams.running():
            streams.map(lambda twin, batch: twin(batch).square().mean().backward(), batches, seed=0)
        return network.weight.grad.clone()

    assert torch.allclose(gradients(1), gradients(2), atol=1e-6)


def test_a_run_in_streams_takes_more_patches_and_repeats_with_dropout(tmp_path):
    data = write_small(tmp_path / "data")
    network = {"_target_": "UNet", "spatial_dims": 2, "channels": [4, 8], "strides": [2], "dropout": 0.5}
    for name in ("one", "other"):
        patches = Watch(Events.ITERATION_COMPLETED, lambda trainer: len(trainer.state.output))
        train_tiny(data, tmp_path / name, {"train#handlers": [patches]}, network=network, streams=3, steps=4)
        assert patches.seen == [6] * 4
    assert same_weights(tmp_path / "one", tmp_path / "other")
