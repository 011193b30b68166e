"""Keeps the records of real runs in src/hva/evidence, and writes the inventory in docs/dev/evidence.md from them.

python scripts/evidence.py record NAME --rig TEXT --evidence KIND REPORT...
python scripts/evidence.py page
"""

import argparse
import hashlib
import inspect
import sys
from pathlib import Path
from typing import get_args

import msgspec

from hva.agent.catalogue import load_builtin
from hva.drivers.collective.find import DOUBLE
from hva.drivers.gpu.tables import Function, declarations
from hva.files.saved import read_report
from hva.gaps.coverage import FOLDER, Evidence, Passed, Record, shipped_records
from hva.gate.selection import api_of
from hva.kit.check import REGISTRY, Check
from hva.model.report import Report
from hva.version import git_sha

PAGE = Path(__file__).resolve().parent.parent / "docs/dev/evidence.md"
HEADING = "\n## Inventory\n"
STRENGTH = get_args(Evidence)
COLUMNS = {"hip": "HIP", "cuda": "CUDA", "opencl": "OpenCL", None: "Needs no GPU"}
CHANGED = " (changed since)"
UNRUN = "compiled only"
INTRODUCTION = f"""\
For each check and back end, the strongest evidence that it works: it has passed on real `hardware`, on a real
`software stack` with no hardware under it, on the vendor's runtime over an `emulator`, or on hva's own `simulator`,
stand-ins and built sysfs trees. For a collective check, `simulator` is real NCCL over the simulated GPU. `test double`
means that it has passed only on hva's stand-in for NCCL and RCCL, which tests the check and says nothing of them.
`{UNRUN}` means that it has passed on none, and `-` that the back end lacks its primitive. Hardware and emulator
evidence gives its commit, and says when the check's file has changed since.

`make docs` writes this section from the records in `src/hva/evidence`; [testing.md](testing.md) says how to add one.
"""


def checks() -> list[Check]:
    load_builtin()
    real = [check for check in REGISTRY.values() if not check.spec.synthetic]
    return sorted(real, key=lambda check: (check.spec.category, check.spec.id))


def fingerprint(check: Check) -> str:
    return hashlib.sha256(Path(inspect.getfile(check.body.function)).read_bytes()).hexdigest()[:12]


def record(rig: str, evidence: Evidence, reports: list[Report]) -> Record:
    """A run with a back end speaks for the checks that use a GPU, and one without for the others."""
    backends = {None if report.sysroot else report.backend for report in reports}
    if len(backends) > 1 or {report.harness.git_sha for report in reports} != {git_sha()}:
        sys.exit("the reports must be of one back end, and of the commit that is checked out")
    if any(STRENGTH.index(evidence) < STRENGTH.index(_most_that_it_shows(report)) for report in reports):
        sys.exit(f"a report shows that its devices were not {evidence}")
    backend = backends.pop()
    entries = [entry for report in reports for entry in report.tests]
    passed = {}
    for check in checks():
        own = [entry for entry in entries if entry.id == check.spec.id]
        statuses = {entry.status for entry in own}
        speaks_for_it = evidence == "hardware" or ("gpu" in check.spec.parts) == bool(backend)
        if speaks_for_it and "pass" in statuses and "fail" not in statuses:
            calls = sorted({call for entry in own for call in entry.calls})
            passed[check.spec.id] = Passed(fingerprint(check), " ".join(calls))
    date = max(report.started or "" for report in reports)[:10]
    return Record(
        rig=rig, evidence=evidence, api=backend and api_of(backend), commit=git_sha(), date=date, passed=passed
    )


def _most_that_it_shows(report: Report) -> Evidence:
    soft_nic = any(nic.vendor_id is None for node in report.nodes for nic in node.environment.rdma_devices[:1])
    if any(node.environment.nccl_path == DOUBLE for node in report.nodes):
        return "test double"
    if report.simulated or report.sysroot:
        return "simulator"
    return "software stack" if report.cpu_stand_in or soft_nic else "hardware"


def page() -> str:
    """Returns the page with its last section, the inventory, made anew."""
    return f"{PAGE.read_text().partition(HEADING)[0]}{HEADING}\n{inventory()}"


def inventory() -> str:
    records = shipped_records()
    rigs = [(each.rig, each.evidence, str(len(each.passed)), each.commit, each.date) for each in records]
    rows = [(f"`{check.spec.id}`", *(_cell(check, api, records) for api in COLUMNS)) for check in checks()]
    totals = [
        (kind, *(str(sum(row[column].startswith(kind) for row in rows)) for column in range(1, len(COLUMNS) + 1)))
        for kind in (*STRENGTH, UNRUN)
    ]
    tables = [
        _table(("Strongest evidence", *COLUMNS.values()), totals),
        _table(("Rig", "Evidence", "Checks passed", "Commit", "Date"), rigs),
        _table(("Check", *COLUMNS.values()), rows),
    ]
    return "\n".join([INTRODUCTION, *tables])


def _cell(check: Check, api: str | None, records: list[Record]) -> str:
    if ("gpu" in check.spec.parts) != bool(api):
        return ""
    witnesses = [each for each in records if check.spec.id in each.passed and api in (None, each.api)]
    if not witnesses:
        return UNRUN if api is None or _has_primitive(check, api) else "-"
    best = min(witnesses, key=lambda each: STRENGTH.index(each.evidence))
    if best.evidence not in ("hardware", "emulator"):
        return best.evidence
    changed = best.passed[check.spec.id].fingerprint != fingerprint(check)
    return f"{best.evidence} {best.commit[:7]}" + (CHANGED if changed else "")


def _has_primitive(check: Check, api: str) -> bool:
    if api == "opencl":  # Whatever it can run, the CPU device has.
        return False
    operations = {each.op for each in declarations(api) if isinstance(each, Function)}
    wanted = [name.split(".", 2)[1:] for name in check.spec.needs if name.startswith(("gpu.api.", "gpu.operation."))]
    return all(api in value.split("|") if kind == "api" else value in operations for kind, value in wanted)


def _table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ("---",) * len(header), *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("page")
    add = commands.add_parser("record").add_argument
    add("name")
    add("--rig", required=True, help="what it ran on, with versions")
    add("--evidence", required=True, choices=STRENGTH)
    add("reports", nargs="+")
    arguments = parser.parse_args()
    if arguments.command == "record":
        made = record(arguments.rig, arguments.evidence, [read_report(path) for path in arguments.reports])
        text = msgspec.json.encode(made).replace(b'"passed":{', b'"passed":{\n').replace(b'"},"', b'"},\n"')
        (FOLDER / f"{arguments.name}.json").write_bytes(text + b"\n")
    PAGE.write_text(page())


if __name__ == "__main__":
    main()
