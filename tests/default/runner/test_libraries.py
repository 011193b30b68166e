"""Hosts whose collective libraries differ."""

from types import SimpleNamespace

from msgspec import msgpack
from msgspec.structs import replace

from hva.model.facts import CollectiveLibrary
from hva.model.messages import JobResult
from hva.model.result import Result
from hva.model.settings import Settings
from hva.model.spec import CheckSpec
from hva.runner.libraries import find_libraries
from support.sysfs import node


def test_a_host_with_another_version_or_none_gets_a_warning():
    versions = {"n0": "2.28.9", "n1": "2.21.5", "n2": None, "n3": "2.28.9"}
    libraries = (CollectiveLibrary(name="NCCL", version=version) for version in versions.values())
    answers = [JobResult(0, Result("pass"), msgpack.encode(library)) for library in libraries]
    session = SimpleNamespace(
        settings=Settings(), hosts=list(versions), lost={}, run=lambda jobs: answers, brief=lambda host, facts: None
    )
    facts = {host: replace(node(1, "nvidia").facts(), name=host) for host in versions}
    _, remarks = find_libraries(session, facts, [CheckSpec(id="sum", category="c", uses=("collective",))])
    assert [(each.part, each.severity) for each in remarks.findings] == [("n1", "warning"), ("n2", "warning")]
