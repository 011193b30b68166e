"""Runs the synthetic set through the real command, and compares every entry with what the harness must report."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from hva.model.report import Entry, Report


@dataclass(frozen=True)
class Expected:
    status: str
    reduced_from: str = ""
    synth: str = ""
    note: str | None = None
    gate_fail: bool = False

    @classmethod
    def seen_in(cls, entry: Entry) -> "Expected":
        return cls(entry.status, " ".join(entry.reduced_from.values()), entry.synth, entry.note, entry.gate_fail)


def _failure(reduced_from: str = "fail", synth: str = "", note: str | None = None) -> Expected:
    return Expected("fail", reduced_from, synth, note, gate_fail=True)


# For each set of flags, the entries of its report. Every one of these runs must fail the gate.
MATRIX: dict[tuple[str, ...], dict[str, Expected]] = {
    ("--filter", "syn_*"): {
        "syn_pass": Expected("pass", "pass"),
        "syn_fail": _failure(),
        "syn_skip": _failure("skip", note="unexpected skip of a MUST_PASS test"),
        "syn_crash_abort": _failure(synth="crash"),
        "syn_crash_segv": _failure(synth="crash"),
        "syn_exit_nonzero": _failure(synth="crash"),
        "syn_corrupt_result": _failure(synth="corrupt"),
        "syn_hang": _failure(synth="timeout"),
        "syn_hang_ignore_sigterm": _failure(synth="timeout"),
        "syn_spawn_grandchild_hang": _failure(synth="timeout"),
        "syn_known_failure_fail": _failure(note="known failure"),
        "syn_known_failure_pass": _failure("pass", note="known failure possibly fixed"),
        "syn_na": Expected("na"),
    },
    ("--filter", "syn_known_*", "--allow-known-failures"): {
        "syn_known_failure_fail": Expected("fail", "fail", note="known failure"),
        "syn_known_failure_pass": _failure("pass", note="known failure possibly fixed"),
    },
    ("--filter", "syn2_*", "-n", "2"): {
        "syn2_barrier": Expected("pass", "pass pass"),
        "syn2_r0fail_r1pass": _failure("fail pass"),
        "syn2_r0pass_r1passive": Expected("pass", "pass none"),
        "syn2_hang": _failure("skip skip", note="unexpected skip of a MUST_PASS test"),
    },
}
_LIMIT_S = 300


def assertions() -> Iterator[tuple[str, str | None]]:
    """Yields each thing that a sound harness does, with what is wrong with it, or None if nothing is."""
    with tempfile.TemporaryDirectory(prefix="hva-selftest-") as folder:
        pid_file = Path(folder, "grandchild.pid")
        for flags, expected in MATRIX.items():
            yield from _compare(flags, expected, pid_file)
        yield "a timeout ends a check's own children", _grandchild_problem(pid_file)


def _compare(flags: tuple[str, ...], expected: dict[str, Expected], pid_file: Path) -> Iterator[tuple[str, str | None]]:
    title = f"hva {' '.join(flags)}"
    command = [sys.executable, "-m", "hva", *flags, "--json", "--report", os.devnull, "--set", "rerun_failed=false"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ACCEPT_")}
    environment["ACCEPT_GC_PIDFILE"] = str(pid_file)
    try:
        run = subprocess.run(
            command, cwd=pid_file.parent, env=environment, capture_output=True, timeout=_LIMIT_S, check=False
        )
        report = msgspec.json.decode(run.stdout, type=Report)
    except subprocess.TimeoutExpired:
        yield title, f"did not end in {_LIMIT_S} s"
        return
    except msgspec.DecodeError as error:
        yield title, f"gave no report ({error}): {run.stderr.decode(errors='replace')[-500:]}"
        return
    seen = {entry.id: Expected.seen_in(entry) for entry in report.tests}
    for name in {**expected, **seen}:
        yield name, _difference(seen.get(name), expected.get(name))
    yield f"{title} fails the gate", _difference((run.returncode, report.verdict, report.stopped), (1, "FAIL", None))


def _difference(seen: object, expected: object) -> str | None:
    return None if seen == expected else f"expected {expected}, saw {seen}"


def _grandchild_problem(pid_file: Path) -> str | None:
    if not pid_file.exists():
        return "the child never started"
    pid = pid_file.read_text().strip()
    return f"process {pid} is still there" if Path("/proc", pid).exists() else None
