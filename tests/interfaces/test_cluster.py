import shutil
import sys
from contextlib import ExitStack

from browser import viewable
from servers import free_port, running, wait_until
from support import rows, slicewise, write_study


def test_every_study_is_done_once_although_a_worker_is_killed(model, export, tmp_path):
    source, out = shutil.copytree(export, tmp_path / "in"), tmp_path / "out"
    for seed in range(70, 79):
        write_study(source / str(seed), seed)
    slicewise("segment", model, source, "--output_dir", tmp_path / "alone", "--min_confidence", 0.1).succeeded()
    port, dask = free_port(), [sys.executable, "-m", "dask"]
    address, local = (
        f"tcp://127.0.0.1:{port}",
        ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )
    logs = [tmp_path / f"worker_{number}.log" for number in (1, 2)]
    with ExitStack() as stack:
        stack.enter_context(running([*dask, "scheduler", *local, "--port", port], tmp_path / "scheduler.log"))
        worker = [*dask, "worker", address, *local, "--nthreads", 1, "--no-nanny"]
        victim, _ = (stack.enter_context(running(worker, log)) for log in logs)
        wait_until(lambda: all("Registered to" in log.read_text() for log in logs))
        command = [
            sys.executable,
            "-m",
            "slicewise",
            "segment",
            model,
            source,
            "--output_dir",
            out,
            "--min_confidence",
            0.1,
            "--scheduler",
            address,
        ]
        client = stack.enter_context(running(command, tmp_path / "client.log"))
        wait_until(lambda: (tmp_path / "client.log").read_text().count("] done") >= 3, pause=0.005)
        victim.kill()
        records = [path for path in out.glob(".*/*.json") if '"status": "done"' in path.read_text()]
        finished = {path: path.stat().st_mtime_ns for path in records}
        assert client.wait(200) == 0
    assert 3 <= len(finished) < 12 and all(path.stat().st_mtime_ns == time for path, time in finished.items())
    assert rows(out) == rows(tmp_path / "alone") and viewable(out / "report.html") == 12
    assert [log.read_text().count("loading its model") for log in logs] == [1, 1]
