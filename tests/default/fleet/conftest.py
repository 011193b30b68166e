import dataclasses
from io import StringIO

import pytest
from msgspec.structs import replace

from hva.fleet.crossing import crossing_options
from hva.fleet.schedule import SweepFlags, fleet_options
from hva.model.settings import Config, Settings
from hva.runner import run as path
from hva.runner.catalogue import Catalogue
from hva.runner.discover import Discovery
from hva.runner.reserve import Reservation
from hva.runner.state import Remarks
from hva.views.console import Console
from hva.views.terminal import Terminal
from support.scripted_fleet import PAIR, Scripted, no_nic


@pytest.fixture
def sweep(monkeypatch):
    """Runs a fleet of hosts with these facts. Only discovery, the catalogue and the workers are made up."""

    def sweep(*hosts, per_host=None, mute=None, rounds=99, specs=(PAIR,), unmet=no_nic, session=None, **more):
        flags = SweepFlags(more.pop("groups", {}), more.pop("all_pairs", False), more.pop("cross_rail", False))
        busy, plain = more.pop("busy", {}), more.pop("plain", False)
        facts = {f"n{number}": replace(each, name=f"n{number}") for number, each in enumerate(hosts)}
        ranks = {"ranks": len(facts) * (per_host or 1), "ranks_per_host": per_host or 1, "rank_per_nic": not per_host}
        config = Config(diagnose=more.pop("diagnose", bool(session)), waivers=more.pop("waivers", ()))
        settings = Settings(hosts=tuple(facts), config=config, **{"no_policy": True} | ranks | more)
        sweep.session = (session or Scripted)(settings, mute, rounds)
        discovery = Discovery({host: facts[host] for host in settings.hosts_with_ranks}, {}, Remarks())
        monkeypatch.setattr(path, "read_catalogue", lambda *_: Catalogue(specs))
        monkeypatch.setattr(path, "discover", lambda _: discovery)
        monkeypatch.setattr(path, "Session", lambda *_, **__: sweep.session)

        def reserve(session, layout, specs):
            slots = [replace(slot, busy_gpus=busy.get(slot.host, ())) for slot in layout.slots]
            layout = dataclasses.replace(layout, slots=slots)
            lacks = {(spec.id, slot): why for spec in specs for slot in layout.slots if (why := unmet(spec, slot))}
            return Reservation(layout, Remarks(), lacks)

        options = dataclasses.replace(
            crossing_options(settings) if plain else fleet_options(settings, flags), reserve=reserve
        )
        return path.run(settings, options, Console(Terminal(StringIO()), quiet=True), lambda *_: None).report

    return sweep
