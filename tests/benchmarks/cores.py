"""Patches trained per second on one core and on two, with the plan of a ten-minute run.

python cores.py DATASET ARCH...
"""

import sys
import tempfile
from pathlib import Path

from measure import measure, print_table

TIMED = """
import os, sys, time
from ignite.engine import Events
from slicewise.commands.train import train
from slicewise.system.allocator import keep_freed_memory
class Clock:
    def attach(self, trainer):
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self.tick)
    def tick(self, trainer):
        if trainer.steps == 5:
            self.began = time.perf_counter()
        elif trainer.steps > 5 and (seconds := time.perf_counter() - self.began) > 8:
            print((trainer.steps - 5) * len(trainer.state.output) / seconds, flush=True)
            os._exit(0)
keep_freed_memory()
train(*sys.argv[1:], minutes=10, pretrained=False, config={"train#handlers": [Clock()]})
"""


def row(dataset, name):
    with tempfile.TemporaryDirectory() as folder:
        arguments = "-c", TIMED, name, dataset, Path(folder, "model")
        one, two = (measure(*arguments, OMP_NUM_THREADS=cores).last_number for cores in "12")
    return [f"`{name}`", f"{one:.0f}", f"{two:.0f}", f"{two / one:.2f}x"]


if __name__ == "__main__":
    print_table(["", "One core", "Two cores", "Ratio"], (row(sys.argv[1], name) for name in sys.argv[2:]))
