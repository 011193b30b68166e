"""A report as JUnit XML. A case fails exactly if it fails the gate, so a CI system's verdict is hva's."""

import re
from xml.etree import ElementTree

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from hva.model.hosts import fold_hosts
from hva.model.report import Entry, Report
from hva.views.console import detail, notices
from hva.views.text import one_line

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
# CI systems cap the file's size, and a fleet has thousands of results for a check.
_MOST_OUTPUTS = 8


def as_junit(report: Report) -> str:
    # Names are unique across runs, because some systems keep only the first case of a name.
    hosts = fold_hosts(node.host for node in report.nodes)
    cases = [_case(entry, hosts, report.launch.np) for entry in report.checks]
    for number, finding in enumerate(report.findings, 1):
        text = f"{finding.evidence}: {finding.summary}\nremedy: {finding.remedy}"
        text += f"\nrepeat: {finding.repeat}" if finding.repeat else ""
        text += f"\n{finding.waiver}" if finding.waiver else ""
        case = TestCase(_line(f"{finding.part}: {finding.cause} ({number})"), "findings")
        if finding.severity == "error":
            case.result = [_outcome(Failure, finding.summary, text)]
        elif finding.waived:
            case.result = [_outcome(Skipped, str(finding.waiver), text)]
        else:
            case.system_out = _block(f"warning, {text}")
        cases.append(case)
    verdict = TestCase(_line(f"acceptance on {hosts}"), "verdict")
    verdict.result = [_outcome(Failure, report.failure)] if report.failure else []
    verdict.system_out = _block("\n".join((*notices(report), *report.idle_waivers)))

    suite = TestSuite("hva")
    suite.add_testcases([verdict, *cases])
    suite.hostname = _line(hosts)
    if report.started:
        suite.timestamp = _line(report.started).removesuffix("Z")
    document = JUnitXml("hva")
    document.add_testsuite(suite)
    document.update_statistics()  # type: ignore[no-untyped-call]
    ElementTree.indent(document._elem)
    return ElementTree.tostring(document._elem, encoding="unicode", xml_declaration=True)


def _case(entry: Entry, hosts: str, ranks: int) -> TestCase:
    devices = list(dict.fromkeys(result.device for result in entry.results if result.device))
    where = hosts + (f"/{devices[0]}" if len(devices) == 1 else "")
    case = TestCase(_line(f"{entry.id} on {where}"), _line(entry.category), round(entry.duration_ms / 1000, 3))
    if entry.gate_fail:
        # An error is a check that gave no result; a failure is one that gave a bad one.
        case.result = [_outcome(Error if entry.synth else Failure, detail(entry, ranks), entry.repeat or "")]
    elif entry.status != "pass":
        case.result = [_outcome(Skipped, detail(entry, ranks))]
    outputs = [result.output for result in entry.results if result.output and result.outcome == "fail"]
    if outputs:
        case.system_out = _block("\n".join(outputs[:_MOST_OUTPUTS]))
    return case


def _outcome(kind: type[Failure | Error | Skipped], message: str, text: str = "") -> Failure | Error | Skipped:
    outcome = kind(_line(message))
    outcome.text = _block(text)
    return outcome


def _line(text: str) -> str:
    return _block(one_line(text))


def _block(text: str) -> str:
    return _NOT_IN_XML.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
