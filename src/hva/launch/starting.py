"""Starts a supervisor on every host, each in the way that suits it."""

from collections.abc import Collection

from hva.agent import processes
from hva.gate.selection import time_limit
from hva.launch.agents import start_local
from hva.launch.here import is_own_address, is_this_machine
from hva.launch.links import Links
from hva.model.errors import LaunchError
from hva.model.settings import Settings
from hva.model.spec import CheckSpec

# For the report, the terminal, and unauthenticated connections at an open port.
_SPARE_DESCRIPTORS = 128
# The steps of discovery that have `probe_timeout_s`.
_DISCOVERY_STEPS = 5
# Its first run, its second after a failure, and as long again to narrow that down.
_RUNS_OF_A_CHECK = 4


def start_hosts(links: Links) -> None:
    """Returns once each host has greeted us or is lost. Raises what `Links.wait` raises."""
    settings = links.settings
    hosts = settings.hosts_with_ranks
    needed = 2 * len(hosts) + _SPARE_DESCRIPTORS
    if len(hosts) > 1 and (allowed := processes.allow_descriptors(needed)) < needed:
        raise LaunchError(f"{len(hosts)} hosts need {needed} open files, and `ulimit -Hn` allows {allowed}")
    remote = []
    for host in hosts:
        if _is_forked(host, settings):
            agent = start_local(links.loop)
            links.attach(host, agent.descriptors, agent)
        else:
            remote.append(host)
    if remote:
        _start_remote(links, remote)
    links.wait(lambda: not links.starting)


def default_limit(settings: Settings, specs: Collection[CheckSpec]) -> float | None:
    """Returns the whole run's time limit, which lets each run of each check take all its time.

    Returns None if no host is remote: a forked supervisor holds each job to its own limit, and is given up if it
    freezes.
    """
    if all(_is_forked(host, settings) for host in settings.hosts_with_ranks):
        return None
    config = settings.config
    waves = -(-len(settings.hosts) // config.ssh_connections)
    probes = _DISCOVERY_STEPS + len({need for spec in specs for need in spec.needs})
    clean_up = 3 * config.kill_grace_s + 2 * processes.DEATH_WAIT_S
    checks = sum(time_limit(spec, settings) + clean_up for spec in specs)
    return round(
        (1 + waves) * config.connect_timeout_s
        + probes * config.probe_timeout_s
        + config.lock_wait_s
        + _RUNS_OF_A_CHECK * settings.repeat * checks
    )


def _is_forked(host: str, settings: Settings) -> bool:
    match settings.launcher.kind:
        case "ssh":
            return is_this_machine(host)
        case "srun":  # Our own node too gets its devices from the step.
            return host == "localhost" or is_own_address(host)
    return False


def _start_remote(links: Links, hosts: list[str]) -> None:
    match links.settings.launcher.kind:
        case "ssh":
            from hva.launch.ssh import start_over_ssh

            start_over_ssh(links, hosts)
        case "srun":
            from hva.launch.slurm import start_under_srun

            start_under_srun(links, hosts)
        case "external":
            from hva.launch.rendezvous import await_external

            await_external(links, hosts)
