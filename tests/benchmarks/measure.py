"""Whole processes, start-up included, one at a time."""

import itertools
import os
import subprocess
import sys
import time
from dataclasses import dataclass

SLICEWISE = ("-m", "slicewise")


@dataclass
class Run:
    seconds: float
    megabytes: float
    printed: str

    @property
    def last_number(self):
        return float(self.printed.split()[-1])

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.megabytes:.0f} MB"


def measure(*arguments, **environment):
    """Run Python with these arguments and further environment variables."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-W", "ignore", *map(str, arguments)],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
    )
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {arguments}\n{printed}")
    return Run(time.perf_counter() - began, usage.ru_maxrss / 1024, printed)


def print_table(columns, rows):
    print()
    for cells in itertools.chain([columns, ["---"] * len(columns)], rows):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
