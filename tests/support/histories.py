"""Weekly reports made by hand, and their history."""

from datetime import datetime, timedelta, timezone

from hva.diagnose.table import finding
from hva.history.digest import Digester
from hva.history.ledger import Ledger
from hva.history.study import history_of
from hva.model.inventory import Card, HostInventory
from hva.model.metric import Metric, Receipt
from hva.model.parts import Part
from hva.model.result import Result
from support.own_reports import entry, report


def monday(week):
    return datetime(2026, 1, 5, 3, tzinfo=timezone.utc) + timedelta(weeks=week)


def nic(guid, number=0, **more):
    return Card(kind="nic", device=f"mlx5_{number}", bdf=f"0000:{number + 1:02x}:00.0", id=guid, **more)


def host(*cards, boot="first", chassis="", **versions):
    return HostInventory(boot_id=boot, chassis_serial=chassis, versions=versions, cards=cards)


def port(name, number=0):
    return Part("nic", name, f"mlx5_{number}")


def bad(part, cause="port-fails-with-all", **more):
    return finding(cause, part, "it doesn't send", "observed", **more)


def measured(values, unit="GB/s", name="write", **receipt):
    """A check with a figure for each rank's first NIC."""
    metrics = (Metric.of(name, unit, [value], 65536, Receipt(**receipt)) for value in values)
    results = tuple(Result("pass", rank=rank, device="mlx5_0", metrics=(each,)) for rank, each in enumerate(metrics))
    return entry(name, results=results, perf={f"{name}.median.64KiB": values[0]})


def week(number, hosts, *entries, **more):
    """`hosts` has each host's inventory. They are the ranks, in order."""
    return report(*entries, hosts=tuple(hosts), inventory=hosts, started=f"{monday(number):%Y-%m-%dT%H:%M:%SZ}", **more)


def fleet_of(count, **versions):
    return {f"n{number}": host(nic(f"guid-{number}"), **versions) for number in range(count)}


def history(reports):
    ledger, digester = Ledger(), Digester()
    for number, each in enumerate(reports):
        ledger.add(f"{number}.json", digester.digest(each.to_json(), ""))
    return history_of(ledger)


def named(troubles):
    return [(each.scope, *map(str, each.parts)) for each in troubles]


def changes(trouble):
    return [(each.what, each.before, each.after, each.time) for each in trouble.changes]
