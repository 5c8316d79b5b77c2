"""How long report.html takes to open in Chromium with 5,000 results.

    python review_page.py RESULTS

RESULTS is an output folder of `slicewise segment`. Its rows are repeated, and it is left as it is.
"""

import itertools
import shutil
import sys
import tempfile
import time
from pathlib import Path

from measure import print_table
from playwright.sync_api import sync_playwright

from slicewise.batch.folder import current_row, entries_of
from slicewise.batch.report import write_report

COUNT = 5000


def write_page(folder):
    entries = itertools.islice(itertools.cycle(entries_of(folder, "segment")), COUNT)
    results = [(current_row(entry) | {"patient_id": f"P{number}"}, entry) for number, entry in enumerate(entries)]
    write_report(folder / "report.html", results)
    return folder / "report.html"


def seconds_in_browser(path):
    """To show the table, to filter it, and to show a row's slices."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        rows, times = page.locator("#scans tbody tr"), [time.perf_counter()]
        page.goto(path.as_uri())
        rows.first.wait_for()
        times.append(time.perf_counter())
        page.fill("#filter", "P4999")
        rows.nth(1).wait_for(state="detached")
        times.append(time.perf_counter())
        rows.first.click()
        page.locator("#stack").wait_for()
        times.append(time.perf_counter())
    return [f"{end - start:.2f} s" for start, end in itertools.pairwise(times)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        report = write_page(shutil.copytree(sys.argv[1], Path(scratch, "results")))
        figures = [COUNT, f"{report.stat().st_size / 1e6:.1f} MB", *seconds_in_browser(report)]
    print_table(["Results", "Page", "Opening it", "Filtering", "Opening a row"], [figures])
