"""The second stage: gives each rank its host, GPU and NIC."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hva.launch.session import Session
from hva.model.facts import HostFacts, RankSlot
from hva.model.parts import Part
from hva.model.settings import Settings
from hva.placement.ranks import other_gpus, place, placement_findings
from hva.runner.discover import discover
from hva.runner.state import Layout, Remarks
from hva.runner.waivers import waivers_on

# Every check of a rank would fail on such a NIC and be waived, and the run would pass with no data moved.
_CARRIES_NOTHING = ("nic-broken", "port-fails-with-all", "gid-none", "device-node-missing")


def place_ranks(facts: Mapping[str, HostFacts], settings: Settings) -> tuple[Layout, Remarks]:
    """Places the ranks that -n and -ppn ask for. Raises UsageError for a device that a host doesn't have."""
    slots, findings = [], []
    local_ranks, note = _off_waived_nics(facts, settings)
    for index, host in enumerate(settings.hosts):
        if host not in facts:
            continue
        ranks = range(settings.ranks)[index * settings.ranks_per_host :][: settings.ranks_per_host]
        own = [place(facts[host], settings, local_rank) for local_rank in local_ranks[: len(ranks)]]
        if note and not index:
            own[0] = replace(own[0], note="; ".join(filter(None, (note, own[0].note))))
        slots += [RankSlot(rank=ranks[n], host=host, worker_index=n, placement=each) for n, each in enumerate(own)]
        others = enumerate(other_gpus(facts[host], settings, own[0]), len(ranks))
        slots += [
            RankSlot(rank=ranks[0], host=host, worker_index=n, placement=each, extra_gpu=True) for n, each in others
        ]
        findings += placement_findings(facts[host], settings, own)
    return Layout(settings, facts, slots), Remarks(findings)


def _off_waived_nics(facts: Mapping[str, HostFacts], settings: Settings) -> tuple[Sequence[int], str]:
    """Returns the local ranks whose devices are used, and a note if some were passed over for a NIC's waiver.

    All hosts pass over the same ones, so that their ranks stay on one rail.
    """
    usual, named = range(settings.ranks_per_host), settings.hcas or settings.devices or settings.gids
    if named or not any(each.cause in _CARRIES_NOTHING for each in settings.config.waivers):
        return usual, ""
    waivers, sound, waived = waivers_on(facts.values(), settings.config), list[int](), list[Part]()
    for local_rank in range(min((len(each.runtime.devices) for each in facts.values()), default=0)):
        ports = ((each.name, place(each, settings, local_rank)) for each in facts.values())
        nics = [Part("nic", host, f"{own.hca}:{own.port}") for host, own in ports if own.hca]
        bad = [replace(nic, device=nic.nic_name) for nic in nics if waivers.hold_for(nic, _CARRIES_NOTHING)]
        waived += bad
        sound += [] if bad else [local_rank]
        if len(sound) == len(usual):
            return sound, f"{waived[0]} has a waiver, so the ranks keep off it" if waived else ""
    return usual, ""


def find_layout(session: Session) -> Layout:
    """Runs the first two stages, for a command that needs no more."""
    return place_ranks(discover(session).facts, session.settings)[0]
