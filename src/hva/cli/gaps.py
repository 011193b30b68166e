"""`hva gaps`: finds the driver calls of a library that no check makes."""

import os
from collections.abc import Sequence
from typing import get_args

import msgspec

from hva.cli import streams
from hva.cli.flags import add_checks_flag, site_files
from hva.cli.parser import Parser
from hva.files.saved import read_report
from hva.files.storage import write_atomically
from hva.gaps.coverage import recorded_calls
from hva.gaps.names import Kind, base_name, kind_of
from hva.gaps.proposals import Proposals, existing, of_kind, only_for_cuda, propose
from hva.gaps.scan import scan
from hva.model.errors import UsageError
from hva.model.settings import Settings
from hva.views.text import columns, one_line

_DESCRIPTION = """\
Finds the HIP, HSA, CUDA, verbs and libfabric calls of a source tree or a shared library, and sets them against the
calls that checks were recorded making.

  hva gaps nccl/src
  hva gaps rccl/src --kind hip                   CUDA's names count as their HIP twins
  hva gaps aws-ofi-nccl --kind ofi               libfabric's calls, the inline ones too
  hva gaps /usr/lib/librccl.so --checks site.py  your own checks count too"""


def main(argv: Sequence[str]) -> int:
    parser = Parser("hva gaps", _DESCRIPTION, usage="hva gaps PATH [flags]")
    add = parser.add_argument
    add("path", metavar="PATH", help="a folder, a source file or a shared library")
    add("--kind", metavar="API", choices=get_args(Kind), help="only the calls of: %(choices)s")
    add_checks_flag(add, "count the checks in this file, by running them on the simulator")
    add("--from-report", metavar="FILE", action="append", default=[], help="count the checks that passed in this run")
    add("--output", metavar="FILE", default="proposed_tests.json", help="default: %(default)s")
    arguments = parser.parse(argv)
    if not os.path.exists(arguments.path):  # noqa: PTH110 - never raises
        raise UsageError(f"{arguments.path}: no such file or folder")
    streams.refuse_to_overwrite(
        "--output", arguments.output, [arguments.path, *arguments.checks, *arguments.from_report]
    )

    reports = [read_report(path) for path in arguments.from_report]
    recorded, uncounted = recorded_calls(Settings(site_files=site_files(arguments.checks)), reports)
    known = {base_name(call) for calls in recorded.values() for call in calls}
    sites, notes, unscanned = scan(arguments.path, known)
    if arguments.kind == "hip" and (unbuilt := only_for_cuda(sites)):
        notes.append(f"left out, as only a CUDA build compiles them: {', '.join(unbuilt)}")
    sites, unreal = existing(of_kind(sites, arguments.kind), known)
    notes += unreal
    if not sites:
        nothing = f"{arguments.path}: found no {arguments.kind or 'HIP, CUDA, verbs or libfabric'} call"
        raise UsageError("; ".join([nothing, *notes[:3], *_not_scanned(unscanned)]))
    proposals = msgspec.structs.replace(propose(arguments.path, sites, recorded), unscanned=tuple(unscanned))
    if twins := [item.call for item in proposals.items if item.covered_by and kind_of(item.exercised_as) != item.kind]:
        notes.append(f"covered only through a HIP twin, as CUDA's driver has no such call: {', '.join(twins)}")
    for note in (*notes, *uncounted):
        streams.complain(f"note: {note}")
    write_atomically(arguments.output, msgspec.json.format(msgspec.json.encode(proposals)) + b"\n", "proposals")
    streams.emit("\n".join(map(one_line, _lines(proposals, arguments.output))))
    return 0


def _lines(proposals: Proposals, path: str) -> list[str]:
    rows = [
        ("PROPOSE", item.call, item.sites[0] + (f" and {len(item.sites) - 1} more" if item.sites[1:] else ""))
        for item in proposals.items
        if item.status == "PROPOSE"
    ]
    percent = 100 * proposals.covered // proposals.total
    total = f"covered: {proposals.covered} of {proposals.total} calls ({percent}%)"
    return [*columns(rows), " | ".join([total, *_not_scanned(proposals.unscanned), f"-> {path}"])]


def _not_scanned(libraries: Sequence[str]) -> list[str]:
    return [f"not scanned: {', '.join(libraries)}"] if libraries else []
