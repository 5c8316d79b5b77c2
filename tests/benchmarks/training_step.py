"""A training step of each default network, beside the same network in eager float32 with stock AdamW.

python training_step.py [SIDE] [ARCH...]
"""

import statistics
import sys
import time
from types import SimpleNamespace

import torch
from monai.inferers import SimpleInferer
from monai.losses import DiceCELoss

from slicewise.networks import build_network
from slicewise.store.bundle import Bundle
from slicewise.system.allocator import keep_freed_memory
from slicewise.training.engine import Parts, SliceTrainer
from slicewise.training.losses import LayeredLoss, SegmentationLoss
from slicewise.training.optimizers import RecipeOptimizer
from slicewise.training.processes import Processes
from slicewise.training.settings import Settings
from slicewise.training.small_maps import use_small_map_convs

BATCH, CHANNELS, CLASSES = 8, 5, 6


def milliseconds(step):
    times = []
    while len(times) < 5 or (sum(times[2:]) < 2 and len(times) < 40):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times[2:])


def default_network(name):
    config = Bundle.find(name).config("train")
    recipe = config["recipes"]["default"]
    sizes = {"in_channels": CHANNELS, "out_channels": CLASSES}
    return build_network(recipe.get("network", {}) | config["network_def"] | sizes), Settings(**recipe["settings"])


def stock_step(name, batch):
    network, _ = default_network(name)
    optimizer, loss = torch.optim.AdamW(network.parameters()), DiceCELoss(to_onehot_y=True, softmax=True, batch=True)
    images = batch["image"].contiguous()

    def step():
        optimizer.zero_grad()
        loss(network(images), batch["label"]).backward()
        optimizer.step()

    return step


def own_step(name, batch):
    network, settings = default_network(name)
    use_small_map_convs(network.to(memory_format=torch.channels_last))
    loss = LayeredLoss(SegmentationLoss(), [slice(0, CLASSES)], side_weight=0)
    optimizer = RecipeOptimizer(network.parameters(), settings.optimizer, settings.learning_rate)
    parts = Parts(network, loss, optimizer, SimpleNamespace(batch_size=BATCH), SimpleInferer())
    trainer = SliceTrainer(parts, settings, Processes(torch.device("cpu")), 1000, 100)
    return lambda: trainer._iteration(trainer, [batch])


def random_batch(side):
    images = torch.randn(BATCH, side, side, CHANNELS).permute(0, 3, 1, 2)
    classes = torch.randint(CLASSES, (BATCH, 1, side, side), dtype=torch.uint8)
    return {"image": images, "label": classes, "unknown": torch.zeros(BATCH, CLASSES, dtype=torch.bool)}


if __name__ == "__main__":
    batch, names = random_batch(int(sys.argv[1]) if sys.argv[1:] else 64), sys.argv[2:] or Bundle.templates()
    # The stock steps go first, because `slicewise train` changes how its process allocates memory.
    stock = {name: milliseconds(stock_step(name, batch)) for name in names}
    keep_freed_memory()
    print("| | Eager float32, ms | slicewise, ms | Speed-up |\n|---|---|---|---|")
    for name in names:
        own = milliseconds(own_step(name, batch))
        print(f"| `{name}` | {stock[name]:.0f} | {own:.0f} | {stock[name] / own:.1f}x |", flush=True)
