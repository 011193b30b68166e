"""A saved report in brief, for a terminal. The ticket and the page share its tables."""

import shlex
from collections import Counter
from typing import get_args

from hva.model.hosts import fold_hosts
from hva.model.report import Node, Report
from hva.model.result import Evidence
from hva.views.blocks import Table, render
from hva.views.burn import burn_tables
from hva.views.console import detail, headline, notices
from hva.views.coverage import exercised_line, not_covered
from hva.views.fleet import fleet_table, with_serials


def as_text(report: Report) -> str:
    heading = [headline(report), *remarks(report)]
    what_is_wrong = [*_findings(report), *_failures(report), left_out(report), fleet_table(report)]
    return render([heading, _counts(report), *burn_tables(report), *what_is_wrong], "text")


def remarks(report: Report) -> list[str]:
    stopped = [f"the run stopped early: {report.stopped}"] if report.stopped else []
    filtered = ["a filter chose the checks"] if report.filtered else []
    return [
        f"note: {text}"
        for text in (*notices(report), *stopped, *filtered, *report.warnings, *report.notes, *report.idle_waivers)
    ]


def _counts(report: Report) -> Table:
    statuses = ("pass", "fail", "skip", "na")
    counts: Counter[tuple[str, str]] = Counter((entry.category, entry.status) for entry in report.checks)
    categories = dict.fromkeys(entry.category for entry in report.checks)
    rows = [(category, *(str(counts[category, status]) for status in statuses)) for category in categories]
    return Table("checks by category", ("category", *statuses), rows)


def _failures(report: Report) -> list[Table]:
    groups = {
        "why the gate failed": [entry for entry in report.checks if entry.gate_fail],
        "failures that were allowed": [each for each in report.checks if each.status == "fail" and not each.gate_fail],
    }
    header, ranks = ("check", "what was seen", "repeat"), report.launch.np
    return [
        Table(title, header, [(entry.id, detail(entry, ranks), entry.repeat or "") for entry in entries], prose_from=1)
        for title, entries in groups.items()
    ]


def _findings(report: Report) -> list[Table]:
    return [
        Table(
            f"findings: {evidence}",
            ("severity", "part", "cause", "what was seen", "remedy", "repeat"),
            [
                (each.grade, each.part, each.cause, with_serials(each), each.remedy, each.repeat or "")
                for each in report.findings
                if each.evidence == evidence
            ],
            prose_from=3,
        )
        for evidence in get_args(Evidence)
    ]


def left_out(report: Report) -> Table:
    reasons = not_covered(report)
    for entry in report.checks:
        if entry.status in ("skip", "na") and not entry.not_covered:
            reasons.setdefault(f"by policy: {entry.reason}" if entry.reason else "by policy", []).append(entry.id)
    if report.unlisted:
        reasons["not in the policy"] = list(report.unlisted)
    rows = [(reason, ", ".join(ids)) for reason, ids in reasons.items()]
    return Table("not covered", ("why", "checks"), rows, prose_from=1)


def run_facts(report: Report) -> Table:
    lost = ", ".join(entry.id for entry in report.checks if entry.synth == "missing")
    facts = {
        "command": shlex.join(report.command),
        "started": report.started,
        "seconds": report.duration_s,
        "seed": report.seed,
        "level": report.level,
        "back end": report.backend,
        "policy": f"{report.policy.path} (sha256 {report.policy.sha256})" if report.policy else report.mode,
        "harness": f"{report.harness.version} (git {report.harness.git_sha})",
        "exercised": exercised_line(report),
        "ended": report.stopped or (f"no result came for {lost}" if lost else "every planned check had its result"),
    }
    return Table("the run", ("what", "value"), [(name, str(v)) for name, v in facts.items() if v not in (None, "")])


def versions(report: Report) -> Table:
    hosts: dict[tuple[str, ...], list[str]] = {}
    for node in report.nodes:
        hosts.setdefault(_versions_of(node), []).append(node.host)
    header = ("hosts", "system", "GPUs", "driver", "runtime", "NIC", "firmware")
    return Table("versions", header, [(fold_hosts(names), *same) for same, names in hosts.items()])


def _versions_of(node: Node) -> tuple[str, ...]:
    seen = node.environment
    runtimes = {"ROCm": seen.rocm_version, "CUDA": seen.cuda_version, "libfabric": seen.libfabric_version}
    nic = seen.rdma_devices[0] if seen.rdma_devices else None
    return (
        ", ".join(filter(None, (seen.os, seen.kernel))),
        f"{seen.gpu_count} {seen.gpu_model or ''}".strip(),
        seen.driver_version or "unknown",
        ", ".join(f"{name} {version}" for name, version in runtimes.items() if version) or "none",
        " ".join(filter(None, (seen.vendor, nic.board_id))) or nic.device if nic else "none",
        (nic and nic.fw_ver) or "unknown",
    )
