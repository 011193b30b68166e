"""The driver calls that checks were seen to make: in the records that hva ships, in reports and on the simulator."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hva.agent.loop import Loop
from hva.launch.interrupts import interruptible
from hva.launch.session import Session
from hva.model.report import Report
from hva.model.result import Result
from hva.model.settings import Settings
from hva.model.spec import CheckSpec
from hva.model.units import KiB
from hva.runner.catalogue import describe_checks
from hva.runner.jobs import run_check
from hva.runner.place import find_layout
from hva.runner.reserve import Needs

FOLDER = Path(__file__).parent.parent / "evidence"

# The kinds of rig, from the strongest to the weakest.
Evidence = Literal["hardware", "software stack", "emulator", "simulator", "test double"]


class Passed(Struct, frozen=True):
    # A hash of the check's source at that time.
    fingerprint: str
    # The symbols, separated by spaces so that a record has one line for each check.
    calls: str = ""


class Record(Struct, frozen=True, kw_only=True):
    """The checks that passed on one rig."""

    rig: str
    evidence: Evidence
    # `hip`, `cuda` or `opencl`, if the rig has a GPU or a stand-in for one.
    api: str | None
    commit: str
    date: str
    passed: dict[str, Passed]


def shipped_records() -> list[Record]:
    return [msgspec.json.decode(file.read_bytes(), type=Record) for file in sorted(FOLDER.glob("*.json"))]


def calls_in(records: Iterable[Record]) -> dict[str, set[str]]:
    """Returns the calls that each check made."""
    calls: dict[str, set[str]] = {}
    for record in records:
        for check_id, passed in record.passed.items():
            calls.setdefault(check_id, set()).update(passed.calls.split())
    return calls


def recorded_calls(settings: Settings, reports: Sequence[Report]) -> tuple[dict[str, set[str]], list[str]]:
    """Returns each check's calls: from hva's records and `reports`, or else for a GPU check from the simulators.

    Only a pass counts, and there is a note on each of the site's checks that has none. No real device is touched.
    """
    calls = calls_in(shipped_records())
    for entry in (entry for report in reports for entry in report.tests if entry.status == "pass"):
        calls.setdefault(entry.id, set()).update(entry.calls)
    reasons: dict[str, list[str]] = {}
    with interruptible() as loop:
        unseen = [spec for spec in describe_checks(loop, settings) if spec.id not in calls and spec.parts]
        new = [spec for spec in unseen if spec.parts == ("gpu",) and spec.group != "pair"]
        for backend in ("sim-hip", "sim-cuda") if new else ():
            simulated = replace(settings, backend=backend, devices=(0,), max_bytes=64 * KiB, duration_s=0.1)
            for check_id, result in _simulate(loop, simulated, new).items():
                if result.outcome == "pass":
                    calls.setdefault(check_id, set()).update(result.calls)
                else:
                    reasons.setdefault(check_id, []).append(f"{backend}: {result.reason}")
        built_in = {spec.id for spec in describe_checks(loop, Settings())} if settings.site_files else None
    uncounted = [spec.id for spec in unseen if built_in and spec.id not in built_in and spec.id not in calls]
    return calls, [_why_uncounted(check_id, reasons.get(check_id, ())) for check_id in uncounted]


def _simulate(loop: Loop, settings: Settings, specs: Sequence[CheckSpec]) -> dict[str, Result]:
    with Session(loop, settings) as session:
        slots, needs = find_layout(session).slots, Needs(session)
        runnable = [spec for spec in specs if not needs.first_unmet(spec.needs, slots)]
        return {spec.id: run_check(session, spec, slots)[slots[0]] for spec in runnable}


def _why_uncounted(check_id: str, reasons: Sequence[str]) -> str:
    why = "; ".join(reasons) or "no simulator can run it"
    return f"{check_id} doesn't count ({why}); once it passes on a device, give that run as --from-report"
