"""Random histories of an output folder, checked against a simple model of what it must hold."""

import contextlib
import os
import random
import shutil
import threading
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest
from support import rows, save_nifti

from slicewise.batch.runner import find_scans, run_batch
from slicewise.batch.task import Task
from slicewise_data.core.errors import InputError, NotApplicableError
from slicewise_data.core.files import write_text
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import phantom
from slicewise_data.datasets.inputs import Selection


@dataclass
class Noting(Task):
    """Stands in for the network: its results say which model saw which scan. The picky model turns odd levels down."""

    model: str

    name = "segment"

    @property
    def identity(self):
        return self.model

    def file_names(self, item):
        return [f"{item.key}/mask.txt", f"{item.key}/seg.txt"] if item.series else [f"{item.key}.nii.gz"]

    def write_results(self, work, volume):
        level = int(volume.voxels.max())
        if self.model == "picky" and level % 2:
            raise NotApplicableError("it is odd")
        for name in self.file_names(work.input):
            write_text(self.output / name, f"{self.model} {level}")
        return {"made": f"{self.model} {level}"}


@dataclass
class Scan:
    """A constant image, whose level no other scan or version has."""

    folder: str
    place: str
    seed: int | None = None
    name: str = ""
    level: int = 0
    is_damaged: bool = False
    # The status and `made` that its row must have. After a kill, either the old or the new row is true.
    row: tuple[str, str] | None = None
    is_uncertain: bool = False
    finished_levels: set[int] = field(default_factory=set)


class History:
    def __init__(self, root, seed):
        self.root, self.random, self.levels = root, random.Random(seed), iter(range(1, 1000))
        self.out, self.model, self.folders, self.corrections = root / "out", "first", {"A": "A", "B": "B"}, set()
        self.scans = [Scan(folder, place) for folder in "AB" for place in ("t1.nii.gz", "sub/x.nii")]
        self.scans += [Scan("A", "ct", 1), Scan("A", "sub/ct", 2), Scan("B", "ct", 3)]
        for scan in self.scans:
            self.edit(scan)

    def path(self, scan):
        return self.root / self.folders[scan.folder] / scan.place

    def edit(self, scan=None):
        scan = scan or self.random.choice(self.scans)
        scan.level = next(self.levels)
        self.mend(scan)

    def mend(self, scan=None):
        scan = scan or self.random.choice([scan for scan in self.scans if scan.is_damaged] or self.scans)
        image = Volume(np.full((4, 4, 3), scan.level, np.int16), np.eye(4), "CT")
        scan.is_damaged, scan.name = False, scan.place
        if scan.seed:
            scan.name = phantom.write_series(image, self.path(scan), scan.seed)
        else:
            save_nifti(image.voxels[0], image.affine, self.path(scan))

    def damage(self):
        scan = self.random.choice(self.scans)
        path = self.path(scan) / "0001.dcm" if scan.seed else self.path(scan)
        if not scan.is_damaged:
            path.write_bytes(path.read_bytes()[:-20])
        scan.is_damaged = True

    def change_model(self):
        self.model = self.random.choice(["first", "second", "picky"])

    def correct_result(self):
        for path in self.random.sample(masks := sorted(self.out.glob("*/mask.txt")), min(1, len(masks))):
            if not path.read_text().startswith("corrected"):
                path.write_text(text := f"corrected {next(self.levels)} from {path.read_text()}")
                self.corrections.add(text)

    def move_output(self):
        if self.out.exists():
            self.out = shutil.move(self.out, self.root / f"out_{next(self.levels)}")

    def move_input(self):
        # A file that is moved and changed between two runs is a new input, so there is a run on each side.
        folder = self.random.choice("AB")
        self.run(folder)
        old, self.folders[folder] = self.root / self.folders[folder], f"moved_{next(self.levels)}"
        shutil.copytree(old, self.root / self.folders[folder])
        shutil.rmtree(old)
        self.run(folder)

    def filter(self):
        scan = self.random.choice([scan for scan in self.scans if scan.seed])
        self.run(scan.folder, scan)

    def kill(self):
        folder, frozen = self.random.choice("AB"), self.root / "frozen"
        with copied_midway(self.out, frozen, self.random.randrange(25)):
            self.segment(folder, Selection())
        if frozen.exists():
            shutil.rmtree(self.out)
            frozen.rename(self.out)
        for scan in self.scans:
            scan.is_uncertain |= scan.folder == folder

    def segment(self, folder, selection):
        with contextlib.suppress(InputError):
            inputs = find_scans(self.root / self.folders[folder], self.out, selection)
            run_batch(Noting(self.out, self.model), inputs)
            return True
        return False

    def run(self, folder=None, only=None):
        folder = folder or self.random.choice("AB")
        taken = [only] if only else [scan for scan in self.scans if scan.folder == folder]
        succeeded = self.segment(folder, Selection(uids=[only.name] if only else []))
        for scan in taken:
            scan.is_uncertain = False
            if scan.is_damaged:
                scan.row = ("failed", "")
            elif self.model == "picky" and scan.level % 2:
                scan.row = ("skipped", "")
            else:
                scan.row = ("done", f"{self.model} {scan.level}")
                scan.finished_levels.add(scan.level)
        statuses = {scan.row[0] for scan in taken}
        assert succeeded == ("done" in statuses and "failed" not in statuses)
        self.check_rows()

    def check_rows(self):
        table = rows(self.out)
        found = Counter((row["input"], row["status"], row.get("made", "")) for row in table)
        expected = Counter((scan.name, *scan.row) for scan in self.scans if scan.row and not scan.is_uncertain)
        assert not expected - found
        extra = Counter(name for name, *_ in (found - expected).elements())
        assert extra <= Counter(scan.name for scan in self.scans if scan.is_uncertain)
        outputs = [row["output"] for row in table if row["output"]]
        assert len(outputs) == len(set(outputs))
        accounted = set()
        for row in table:
            if row["status"] == "done":
                path = self.out / row["output"]
                files = [path / "mask.txt", path / "seg.txt"] if row["patient_id"] else [path]
                assert all(file.read_text().endswith(row["made"]) for file in files)
                accounted.add(row["output"])
            elif " is kept from an earlier run" in row["reason"]:
                assert row["status"] == "failed"
                accounted.add(row["reason"].partition(" is kept from")[0].rpartition(" ")[2])
        # No mask stands where a current one would, unless a row accounts for it.
        for path in (*self.out.glob("*/mask.txt"), *self.out.glob("*.nii.gz"), *self.out.glob("sub/*.nii.gz")):
            assert (path.parent if path.suffix == ".txt" else path).relative_to(self.out).as_posix() in accounted
        assert not [path for path in self.out.rglob("*") if path.name.startswith((".partial", "staged"))]

    def check_nothing_is_lost(self):
        visible = [path for path in self.out.glob("[!.]*") for path in (path, *path.rglob("*"))]
        texts = {path.read_text() for path in visible if path.name.endswith((".txt", ".nii.gz"))}
        levels = {int(text.split()[-1]) for text in texts}
        assert self.corrections <= texts and all(scan.finished_levels <= levels for scan in self.scans)


@contextlib.contextmanager
def copied_midway(folder, copy, changes):
    """What a kill would leave: a copy of the folder after this many files were renamed or deleted."""
    count, lock = iter(range(changes + 1)), threading.Lock()

    def watched(real):
        def call(*arguments, **options):
            with lock:
                if next(count, None) == changes:
                    shutil.copytree(folder, copy)
                return real(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        yield


@pytest.mark.parametrize("seed", range(int(os.environ.get("SLICEWISE_HISTORIES", "6"))))
def test_no_result_is_lost_and_every_input_has_one_true_row(tmp_path, seed):
    history = History(tmp_path, seed)
    steps = {"run": 4, "edit": 3, "damage": 2, "mend": 2, "filter": 1, "change_model": 2, "kill": 3}
    steps |= {"correct_result": 1, "move_input": 1, "move_output": 1}
    for step in history.random.choices(list(steps), list(steps.values()), k=40):
        print(step)
        getattr(history, step)()
        history.check_nothing_is_lost()
    for folder in "AB":
        history.run(folder)
    history.check_nothing_is_lost()
    assert len(rows(history.out)) == len(history.scans)
