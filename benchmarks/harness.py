"""What the harness costs: start-up, each check, contexts and memory."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import HVA, command, figure, interleaved, run_of

EMPTY_CHECKS = """
from hva import check
for number in range({count}):
    check(f"empty_{{number}}", category="site/empty")(lambda: None)
"""
# Its category sorts last, so it runs last. Its worker's ancestors are the fork server, the supervisor and the launcher.
PEAK_MEMORY = """
import os, re
@check(category="site/zz")
def peak_memory():
    pid = os.getpid()
    for _ in range(4):
        status = open(f"/proc/{pid}/status").read()
        pid = re.search(r"PPid:\\s*(\\d+)", status)[1]
        print(re.search(r"VmHWM:\\s*(\\d+)", status)[1])
"""
# A site file runs in the fork server, so this wraps the opening of a context in every worker.
COUNT_CONTEXTS = """
from hva import check
from hva.drivers.table import Table
call = Table.call
def counting(self, op, *args, **more):
    if self.entries[op].symbol == "clCreateContext":
        print(file=open({log!r}, "a"), flush=True)
    return call(self, op, *args, **more)
Table.call = counting
check("unused", category="site/unused")(lambda: None)
"""


def figures() -> Iterator[str]:
    python, version = interleaved(command(sys.executable, "-c", "pass"), command(HVA, "--version"), rounds=30)
    yield figure("hva --version / python -c pass", version / python, "x", at_most=5)
    with tempfile.TemporaryDirectory() as name:
        yield from _cost_of_a_check(Path(name))
        yield from _warm_workers(Path(name))


def _cost_of_a_check(folder: Path) -> Iterator[str]:
    def site_run(count: int, more: str = "") -> tuple[object, ...]:
        (folder / f"{count}.py").write_text(EMPTY_CHECKS.format(count=count) + more)
        return "--checks", folder / f"{count}.py", "--filter-category", "site/*"

    one, thousand, many = interleaved(*(run_of(*site_run(count)) for count in (1, 1000, 10_000)), rounds=3)
    yield figure("harness time for each of 1,000 empty checks", (thousand - one) / 999 * 1e3, "ms", at_most=1.5)
    yield figure("harness time for each of 10,000", (many - one) / 9999 * 1e3, "ms", at_most=1.5)
    yield figure("whole run's time a check, 10,000 / 1,000", many / 10 / thousand, "x", at_most=1)

    command(HVA, *site_run(10_000, PEAK_MEMORY), "--report", folder / "report.json")()
    last = json.loads((folder / "report.json").read_text())["tests"][-1]
    _, _, supervisor, launcher = (int(kib) * 1024 / 1e6 for kib in last["results"][0]["output"].split())
    yield figure("supervisor's peak memory after 10,000 checks", supervisor, "MB", at_most=100)
    yield figure("launcher's peak memory after 10,000 checks", launcher, "MB", at_most=100)


def _warm_workers(folder: Path) -> Iterator[str]:
    flags = ("--allow-cpu", "--max-bytes", "1MiB", "--filter-category", "gpu/*")
    warm, isolated = interleaved(run_of(*flags), run_of(*flags, "--isolate", "all"), rounds=3)
    yield figure(f"--isolate all / warm workers ({isolated:.1f} s / {warm:.1f} s)", isolated / warm, "x", at_least=5)

    log = folder / "contexts"
    (folder / "count.py").write_text(COUNT_CONTEXTS.format(log=str(log)))
    run_of(*flags, "--checks", folder / "count.py")()
    if log.exists():
        yield figure("OpenCL contexts started by a healthy run", len(log.read_text()), "")
