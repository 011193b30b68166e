"""Write and read bandwidth against perftest's, over Soft-RoCE in the virtual machine. It needs Debian's `perftest`."""

import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.timing import in_turns, ratio_figure

SIZE, DEPTH, REQUESTS = 65536, 128, 256
PORT = 18515
ROOT = Path(__file__).resolve().parent.parent


def figures() -> Iterator[str]:
    inside = [sys.executable, ROOT / "scripts/rdma_vm", sys.executable, "-m", __name__]
    yield from subprocess.check_output(inside, cwd=ROOT, text=True).splitlines()


def _ours(verb: str) -> float:
    """A run in a fork, because a new Python takes ten seconds to start in there."""
    from hva.cli.run import main
    from hva.files.saved import read_report
    from hva.measure.perf_keys import parse

    def run(flags: list[str]) -> None:
        sys.stdout = Path("/dev/null").open("w")  # noqa: SIM115
        main(flags)

    with tempfile.NamedTemporaryFile() as report:
        flags = ["-n", "2", "--hca", "rxe0,rxe1", "--kind", "perf", "--filter", f"deep_queue_of_{verb}s_arrives"]
        process = multiprocessing.get_context("fork").Process(target=run, args=([*flags, "--report", report.name],))
        process.start()
        process.join()
        [entry] = read_report(report.name).tests
    return next(metric.median for metric in parse(entry.perf) if metric.size == SIZE)


def _theirs(verb: str) -> float:
    command = f"ib_{verb}_bw -F -x 1 -s {SIZE} -t {DEPTH} -n {REQUESTS} -p {PORT} --report_gbits".split()
    with subprocess.Popen([*command, "-d", "rxe0"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not subprocess.check_output(["ss", "-Hltn", f"sport = :{PORT}"]):
                time.sleep(0.05)
            table = subprocess.check_output([*command, "-d", "rxe1", "127.0.0.1"], stderr=subprocess.STDOUT, text=True)
        finally:
            server.kill()
    # perftest prints two decimals of its rate, and six of its messages in millions a second.
    row = re.search(rf"^ *{SIZE}\s+{REQUESTS}\s+\S+\s+\S+\s+(\S+)", table, re.MULTILINE)
    assert row, table
    return float(row[1]) * SIZE / 1e3


if __name__ == "__main__":
    from hva.agent.catalogue import load_builtin

    load_builtin()
    for each in ("write", "read"):
        ours, theirs = in_turns(partial(_ours, each), partial(_theirs, each), rounds=int(*sys.argv[1:] or [9]))
        what = f"{each} bandwidth / ib_{each}_bw's ({max(theirs) * 1e3:.0f} MB/s at best), 64 KiB, depth {DEPTH}"
        print(ratio_figure(what, ours, theirs, at_least=0.9), flush=True)
