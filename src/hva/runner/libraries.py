"""Asks each host for its collective library, in a process that may crash of it."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hva.diagnose.table import finding
from hva.launch.session import Session
from hva.model.facts import CollectiveLibrary, HostFacts
from hva.model.hosts import fold_hosts
from hva.model.messages import FindCollectiveLibrary
from hva.model.parts import Part
from hva.model.result import Finding, Result
from hva.model.spec import CheckSpec, Unmet
from hva.runner.jobs import ask_hosts
from hva.runner.state import Remarks


def find_libraries(
    session: Session, known: Mapping[str, HostFacts], specs: Sequence[CheckSpec]
) -> tuple[dict[str, HostFacts], Remarks]:
    """Returns the facts with each host's library, if a check or --expect wants it.

    The remarks name it, and hosts that differ.
    """
    facts = dict(known)
    settings = session.settings
    used = any("collective" in spec.uses or (spec.is_the_burn and settings.spans_hosts) for spec in specs)
    wanted = settings.sysroot is None and (used or "nccl" in settings.config.expect)
    asked = [
        host for host, each in facts.items() if wanted and each.runtime.devices and each.runtime.backend != "opencl"
    ]
    hosts: dict[CollectiveLibrary, list[str]] = {}
    for host, answer in ask_hosts(session, FindCollectiveLibrary(), CollectiveLibrary, fresh=True, only=asked).items():
        if isinstance(answer, Result):
            problem = Unmet.from_failure("loading the collective library failed", answer, of_the_gpu=False)
            answer = CollectiveLibrary(problem=replace(problem, for_us_alone=True))  # noqa: PLW2901
        facts[host] = replace(facts[host], collectives=answer)
        session.brief(host, facts[host])
        hosts.setdefault(answer, []).append(facts[host].name)
    notes = [
        f"collectives: {library}" + (f" on {fold_hosts(names)}" if len(hosts) > 1 else "")
        for library, names in hosts.items()
        if library.version
    ]
    return {host: facts[host] for host in session.hosts}, Remarks(_differences(hosts), notes)


def _differences(hosts: Mapping[CollectiveLibrary, Sequence[str]]) -> list[Finding]:
    """Names each host that lacks the version which most have."""
    by_version: dict[str | None, list[str]] = {}
    for library, names in hosts.items():
        by_version.setdefault(library.version, []).extend(names)
    usual = max(filter(None, by_version), key=lambda version: len(by_version[version]), default=None)
    return [
        finding(
            "collective-library-differs",
            Part("host", name),
            f"it has {library if library.version else 'no collective library that loads'}, "
            f"and {len(by_version[usual])} host(s) have {usual}",
            "observed",
            severity="warning",
        )
        for library, names in hosts.items()
        for name in names
        if library.version != usual
    ]
