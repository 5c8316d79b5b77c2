"""`slicewise listen` under 20 series from four senders at once, beside `slicewise segment` on the same series.

python node.py MODEL SERIES_FOLDER QUIET_SECONDS [OPTION...]

The series is copied under new UIDs. The options, such as --min_confidence 0, go to both commands.
"""

import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pydicom
from measure import SLICEWISE, measure, print_table
from pydicom.uid import generate_uid

SERIES, SENDERS, MARGIN = 20, 4, 1.2
# pynetdicom installs programs of the same names.
DCMTK = Path(shutil.which("dcmconv")).parent


def copies(source, folder):
    """Each copy's folder, by its PatientID."""
    images = [pydicom.dcmread(path) for path in sorted(source.glob("*.dcm"))]
    for number in range(SERIES):
        (folder / f"P{number}").mkdir(parents=True)
        study, series = generate_uid(), generate_uid()
        for place, image in enumerate(images, start=1):
            image.PatientID, image.StudyInstanceUID, image.SeriesInstanceUID = f"P{number}", study, series
            image.SOPInstanceUID = image.file_meta.MediaStorageSOPInstanceUID = generate_uid()
            image.InstanceNumber, image.ImagesInAcquisition = place, len(images)
            image.save_as(folder / f"P{number}/{place}.dcm")
    return {path.name: path for path in folder.iterdir()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def started(stack, command, port):
    process = stack.enter_context(subprocess.Popen([*map(str, command), port], stdout=subprocess.DEVNULL))
    stack.callback(process.terminate)
    while subprocess.run([DCMTK / "echoscu", "-q", "127.0.0.1", port]).returncode:
        if process.poll() is not None:
            sys.exit(f"failed: {command}")
        time.sleep(0.2)
    return process


def through_the_node(model, folders, quiet, options, scratch, seconds):
    """When each series had been sent, when its result came back, and the node's memory in MB as each did."""
    back, port, back_port = scratch / "back", free_port(), free_port()
    back.mkdir()

    def send(folder):
        command = [DCMTK / "storescu", "-R", "+sd", "127.0.0.1", port, folder]
        subprocess.run(command, check=True, env={"TCP_NODELAY": "1"})
        return time.time()

    with ExitStack() as stack:
        started(stack, [DCMTK / "storescp", "--unique-filenames", "-od", back], back_port)
        command = [sys.executable, *SLICEWISE, "listen", model, *options, "--output_dir", scratch / "node"]
        command += ["--quiet_seconds", quiet, "--send", f"BACK@127.0.0.1:{back_port}", "--port"]
        node = psutil.Process(started(stack, command, port).pid)
        sending = stack.enter_context(ThreadPoolExecutor(SENDERS)).map(send, folders.values())
        peaks, deadline = [0] * SERIES, time.time() + seconds
        while (count := len(list(back.glob("RS.*")))) < SERIES and time.time() < deadline:
            peaks[count] = max(peaks[count], node.memory_info().rss / 2**20)
            time.sleep(0.1)
        sent = dict(zip(folders, sending, strict=True))
    return sent, [(pydicom.dcmread(path).PatientID, path.stat().st_mtime) for path in back.glob("RS.*")], peaks


def main(model, source, quiet, options, scratch):
    folders = copies(source, scratch / "in")
    segment = [*SLICEWISE, "segment", model]
    # The first run converts the network.
    measure(*segment, folders["P0"], *options, "--output_dir", scratch / "first")
    batch = measure(*segment, scratch / "in", *options, "--output_dir", scratch / "batch")
    each = batch.seconds / SERIES
    sent, results, peaks = through_the_node(model, folders, quiet, options, scratch, 120 + quiet + 5 * batch.seconds)

    returned, lines = dict(results), []
    for name in sorted(returned, key=sent.get):
        # Itself, and those that were sent before it and still had no result when it was sent.
        ahead = sum(sent[other] <= sent[name] < returned[other] for other in returned)
        lines.append((name, ahead, returned[name] - sent[name], quiet + MARGIN * each * ahead))
    print_table(
        ["Series", "In the queue", "Seconds to its result", "Allowed"],
        [(name, ahead, f"{took:.1f}", f"{allowed:.1f}") for name, ahead, took, allowed in lines],
    )
    print(f"\nsegment: {each:.2f} s a series, {batch.megabytes:.0f} MB")
    print(f"listen: {SERIES - len(returned)} lost, {len(results) - len(returned)} sent twice")
    print(f"{sum(took <= allowed for *_, took, allowed in lines)} of {SERIES} within the time allowed")
    print("peak MB during each five results:", *(f"{max(peaks[at : at + 5]):.0f}" for at in range(0, SERIES, 5)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), sys.argv[4:], Path(folder))
