"""The second stage: gives each rank its host, GPU and NIC."""

from collections.abc import Mapping

from hva.launch.session import Session
from hva.model.facts import HostFacts, RankSlot
from hva.model.settings import Settings
from hva.placement.ranks import other_gpus, place, placement_findings
from hva.runner.discover import discover
from hva.runner.state import Layout, Remarks


def place_ranks(facts: Mapping[str, HostFacts], settings: Settings) -> tuple[Layout, Remarks]:
    """Places the ranks that -n and -ppn ask for. Raises UsageError for a device that a host doesn't have."""
    slots, findings = [], []
    for index, host in enumerate(settings.hosts):
        if host not in facts:
            continue
        ranks = range(settings.ranks)[index * settings.ranks_per_host :][: settings.ranks_per_host]
        own = [place(facts[host], settings, local_rank) for local_rank in range(len(ranks))]
        slots += [RankSlot(rank=ranks[n], host=host, worker_index=n, placement=each) for n, each in enumerate(own)]
        others = enumerate(other_gpus(facts[host], settings, own[0]), len(ranks))
        slots += [
            RankSlot(rank=ranks[0], host=host, worker_index=n, placement=each, extra_gpu=True) for n, each in others
        ]
        findings += placement_findings(facts[host], settings, own)
    return Layout(settings, facts, slots), Remarks(findings)


def find_layout(session: Session) -> Layout:
    """Runs the first two stages, for a command that needs no more."""
    return place_ranks(discover(session).facts, session.settings)[0]
