"""Waits for supervisors that something else has started: mpirun, Kubernetes, or an operator."""

from collections.abc import Sequence

from hva.agent.handshake import read_secret
from hva.launch.links import Links
from hva.launch.rendezvous import Rendezvous, listen_address


def await_external(links: Links, hosts: Sequence[str]) -> None:
    launcher, limit = links.settings.launcher, links.settings.config.connect_timeout_s
    address = listen_address(links.settings, hosts), launcher.port
    with Rendezvous(links.loop, address, read_secret(launcher.secret_file), hosts) as rendezvous:

        def all_came() -> bool:
            rendezvous.drop_the_slow()
            return len(rendezvous.arrived) == len(hosts)

        links.wait(all_came, limit)
        others = f"; turned away: {', '.join(rendezvous.turned_away)}" if rendezvous.turned_away else ""
        rendezvous.hand_over(
            links, f"no `hva --worker` of that name joined within {limit:g} s (connect_timeout_s){others}"
        )
