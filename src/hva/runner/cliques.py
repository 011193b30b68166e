"""Finds the hosts of a run that NVLink joins, as in a GB200 rack."""

from collections.abc import Mapping

from msgspec import json

from hva.drivers.nvml import Nvml
from hva.kit.host.questions import NVML
from hva.launch.session import Session
from hva.model.facts import GpuRuntime
from hva.model.messages import AskMachine
from hva.model.result import Result
from hva.runner.asking import ask_hosts


def find_clique_peers(session: Session, runtimes: Mapping[str, GpuRuntime]) -> dict[str, int]:
    """Counts, for each host that has any, the other hosts with a GPU in one of its cliques."""
    hosts = [host for host, runtime in runtimes.items() if runtime.backend == "cuda" and runtime.devices]
    if len(hosts) < 2:
        return {}
    members: dict[str, set[str]] = {}
    for host, answer in ask_hosts(session, AskMachine(NVML.name), bytes, only=hosts).items():
        # The host checks report an NVML that doesn't answer.
        for gpu in () if isinstance(answer, Result) else json.decode(answer, type=Nvml).gpus.values():
            if gpu.fabric_clique:
                members.setdefault(gpu.fabric_clique, set()).add(host)
    peers: dict[str, set[str]] = {}
    for clique in members.values():
        for host in clique:
            peers.setdefault(host, set()).update(clique - {host})
    return {host: len(others) for host, others in peers.items() if others}
