"""What other machines need, as far as a CPU under Linux can show it."""

import resource
from contextlib import nullcontext

import numpy as np
import psutil
import pytest
import torch
from ignite.engine import Events
from monai.engines import IterationEvents
from training_support import Watch, train_tiny, write_small

from slicewise.training import config, engine
from slicewise.training.cache import CachedCase, release_arrays
from slicewise_data.core.errors import SlicewiseError

FUSED_SGD = {"_target_": "torch.optim.SGD", "params": "$@network.parameters()", "momentum": 0.9, "fused": True}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_small(tmp_path_factory.mktemp("small"))


@pytest.mark.parametrize(("slots", "settings"), [({}, {"optimizer": "sgd"}), ({"optimizer": FUSED_SGD}, {})])
def test_a_first_step_that_overflows_in_float16_leaves_the_optimiser_untouched(slots, settings, small, tmp_path):
    def overflow(trainer):
        if trainer.steps == 0:
            trainer.network.head.bias.grad[0] = torch.inf

    def momenta(trainer):
        state = trainer.optimizer.state_dict()
        return sum(len(member["state"]) for member in state.get("members", [state]))

    spoiler = Watch(IterationEvents.BACKWARD_COMPLETED, overflow)
    counts = Watch(Events.ITERATION_COMPLETED, momenta)
    handlers = {"train#handlers": [spoiler, counts]}
    train_tiny(small, tmp_path / "m", slots | handlers, precision="float16", steps=6, **settings)
    assert counts.seen[0] == 0 < counts.seen[-1]


def test_running_out_of_memory_gets_advice(small, tmp_path):
    with pytest.raises(SlicewiseError, match=r"^training ran out of memory; halve batch_size[^\n]*$"):
        train_tiny(small, tmp_path / "m", {"loss": "$lambda *_: torch.empty(2**60, dtype=torch.uint8)"})


def test_a_library_call_asks_for_exact_float32_and_leaves_the_process_as_it_was(small, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(engine, "exact_float32", lambda device, dtype: asked.append(dtype) or nullcontext())
    monkeypatch.setattr(config, "keep_freed_memory", lambda: pytest.fail("the allocator was changed"))
    children = Watch(Events.ITERATION_COMPLETED, lambda _: len(psutil.Process().children()))
    before = len(psutil.Process().children())
    train_tiny(small, tmp_path / "m", {"train#dataloader#num_workers": 2, "train#handlers": [children]})
    assert asked == [torch.float32] and max(children.seen) <= before
    # Windows cannot delete a file that is mapped.
    assert not any(str(tmp_path) in region.path for region in psutil.Process().memory_maps())


def test_the_cache_needs_no_more_open_files_than_macos_allows(tmp_path):
    for number in range(400):
        np.save(tmp_path / f"{number}.npy", np.full((2, 3), number).T)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        arrays = [CachedCase(tmp_path).array(str(number)) for number in range(400)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        release_arrays()
    assert np.array_equal(np.stack(arrays), np.arange(400)[:, None, None] + np.zeros((3, 2)))
