"""The real planner and blame, over simulated ports that die, flap and lose packets while the sweep runs."""

import random
from collections import Counter
from dataclasses import dataclass, replace
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hva.fleet.findings import crossing_attributions, path_attributions
from hva.fleet.matrix import assign_blame
from hva.fleet.planner import MOST_ROUNDS
from support.fleet import ports_of, swept


@dataclass(frozen=True)
class Fault:
    flow: str = "lost"
    # Whether it spoils what the port sends, what it receives, or both.
    ways: str = "sr"
    # How many of the port's transfers work first. A pair test has two, so it may die in the middle of one.
    lifetime: int = 0
    # For a port that flaps: whether it is down, for each of its transfers in turn.
    down: tuple[bool, ...] = ()
    # Its host counts the times that its link goes down.
    counted: bool = False
    # If given, it is down only in tests with these partners: the coincidence that most makes them look bad.
    only_with: frozenset = frozenset()

    @property
    def is_intermittent(self):
        return bool(self.down) and not self.counted


class Fabric:
    """Plays the faults, and notes which of them have shown."""

    def __init__(self, faults):
        self.faults, self._transfers, self._fell = faults, Counter(), set()
        # The partners with which each port has spoiled a transfer.
        self.spoiled = {}

    def transfer(self, sender, receiver):
        flow = "works"
        for port, partner, way in ((sender, receiver, "s"), (receiver, sender, "r")):
            number, fault = self._transfers[port], self.faults.get(port)
            self._transfers[port] += 1
            down = fault and (not fault.down or fault.down[number % len(fault.down)])
            if down and way in fault.ways and number >= fault.lifetime and partner in (fault.only_with or [partner]):
                flow = fault.flow
                self.spoiled.setdefault(port, set()).add(partner)
                self._fell |= {port} if fault.counted else set()
        return flow

    def sweep(self, ports, losses=(), **options):
        """`losses` holds the hosts that are lost, by round."""

        def read_counters(schedule, pairs):
            schedule.lose(dict(losses).get(schedule.round_count, ()))
            for port in self._fell & schedule.matrix.results.keys():
                schedule.matrix.mark_bad(port)

        schedule = swept(ports, self.transfer, after_round=read_counters, **options)
        return schedule, [*path_attributions(schedule.matrix, {}), *crossing_attributions(schedule, {})]


def named_by(found, ports):
    """Returns the ports that each finding names, by themselves or by their host, switch or rail."""

    def names(part, port):
        return part == port.part or str(part) in (port.host, f"switch {port.group}", f"rail {port.rail}")

    return [{port for port in ports for part in each.finding.parts if names(part, port)} for each in found]


WAYS = st.sampled_from(["s", "r", "sr"])
LASTING = st.builds(Fault, st.sampled_from(["lost", "large-lost", "corrupt", "lossy"]), WAYS, st.integers(0, 12))
PATTERNS = st.lists(st.booleans(), min_size=2, max_size=24).map(tuple)
FLAPPING = st.builds(Fault, down=PATTERNS, counted=st.just(True))
# Only the pair tests can show these. One that is seldom down looks healthy, and so serves as a reference port.
SELDOM = st.sets(st.integers(0, 11), min_size=1, max_size=3).map(lambda at: tuple(n // 2 in at for n in range(96)))
UNCOUNTED = st.builds(Fault, st.sampled_from(["lost", "lossy"]), WAYS, down=PATTERNS | SELDOM)


@st.composite
def fleets(draw):
    """Any number of ports are dead, lossy, dying or flapping, and two on each rail may be so only now and then."""
    rails = draw(st.integers(1, 2))
    ports = ports_of(
        draw(st.integers(2, 8) | st.integers(2, 40)), rails, leaf=draw(st.sampled_from([0, 0, 1, 2, 3, 8]))
    )
    faults = draw(
        st.dictionaries(st.sampled_from(ports), LASTING | FLAPPING, max_size=draw(st.sampled_from([1, 3, 40])))
    )
    for rail in range(rails):
        on_rail = st.sampled_from(ports[rail::rails])
        victims = draw(st.frozensets(on_rail, max_size=2))
        for port, fault in draw(
            st.dictionaries(on_rail, UNCOUNTED, min_size=draw(st.integers(0, 2)), max_size=2)
        ).items():
            faults[port] = replace(fault, only_with=victims)
    return ports, faults


def lacks_a_third_reference(port, faults, matrix):
    """Returns whether its rail has two intermittent ports, and no healthy one besides it that has ever passed."""
    intermittent = [each for each, fault in faults.items() if fault.is_intermittent and each.rail == port.rail]
    passed = {each for each in matrix.last_pass if each.rail == port.rail}
    return len(intermittent) == 2 and not passed - {port, *faults}


def assert_no_healthy_part_is_blamed_alone(found, ports, fabric, matrix):
    for each, named in zip(found, named_by(found, ports), strict=True):
        assert each.pairs, each.finding
        assert any(part.kind in ("nic", "host") for part in each.finding.parts), each.finding
        excused = {port for port in each.ports if lacks_a_third_reference(port, fabric.faults, matrix)}
        assert excused or named & fabric.spoiled.keys(), each.finding
        if [part.kind for part in each.finding.parts] == ["host"]:
            assert set(each.ports) <= fabric.spoiled.keys() | excused, each.finding


@settings(max_examples=400, deadline=None)
@given(fleets(), st.integers(0, 99), st.booleans())
def test_no_healthy_part_is_blamed_alone_and_no_bad_port_is_missed(fleet, seed, all_pairs):
    ports, faults = fleet
    fabric = Fabric(faults)
    schedule, found = fabric.sweep(ports, seed=seed, all_pairs=all_pairs and len(ports) < 12)
    assert_no_healthy_part_is_blamed_alone(found, ports, fabric, schedule.matrix)
    # A brief failure with a partner that has failed too looks just like the partner's own.
    shown = {
        port
        for port, partners in fabric.spoiled.items()
        if not faults[port].is_intermittent
        or any(not lacks_a_third_reference(each, faults, schedule.matrix) for each in partners - fabric.spoiled.keys())
    }
    dead = {port for port, fault in faults.items() if not fault.lifetime and not fault.down}
    # The report lists a port as not tested if its only partners had their links go down.
    unjudged = set(assign_blame(schedule.matrix).unjudged)
    assert all(faults[each.partner].counted for port in unjudged for each in schedule.matrix.recent_failures(port))
    assert shown | dead <= unjudged.union(*named_by(found, ports))
    assert schedule.round_count <= MOST_ROUNDS + len(ports) * all_pairs


@pytest.mark.parametrize(("hosts", "leaf"), [(3, 0), (4, 0), (7, 0), (8, 2), (24, 8)])
@pytest.mark.parametrize("ways", ["s", "r", "sr"])
def test_a_port_that_dies_during_any_of_its_transfers_is_named_alone(hosts, leaf, ways):
    ports = ports_of(hosts, leaf=leaf)
    for port in ports[:8]:
        for lifetime in range(3):
            schedule, found = Fabric({port: Fault(ways=ways, lifetime=lifetime)}).sweep(ports)
            assert [each.finding.part for each in found] == [str(port)]
            assert schedule.round_count <= 7


@pytest.mark.parametrize(("hosts", "leaf"), [(3, 0), (4, 0), (16, 0), (16, 4)])
@pytest.mark.parametrize("tests_down", [1, 2, 3])
def test_a_port_that_keeps_flapping_is_named_alone_without_any_counter(hosts, leaf, tests_down):
    ports, rng = ports_of(hosts, leaf=leaf), random.Random(tests_down)
    for port in ports:
        down = [False] * 2 + [True] * 2 * tests_down + [rng.random() < 0.3 for _ in range(60)]
        _, found = Fabric({port: Fault(down=tuple(down))}).sweep(ports)
        assert [each.finding.part for each in found] == [str(port)]


@pytest.mark.parametrize(("hosts", "leaf"), [(4, 0), (6, 0), (6, 3)])
@pytest.mark.parametrize("down", [(True,), (True, True, False, False), (False, False, True, True)])
def test_two_ports_that_fail_only_with_one_healthy_port_put_no_blame_on_it_alone(hosts, leaf, down):
    ports = ports_of(hosts, leaf=leaf)
    for victim in ports:
        for two in combinations([port for port in ports if port != victim], 2):
            fabric = Fabric(dict.fromkeys(two, Fault(down=down, only_with=frozenset([victim]))))
            schedule, found = fabric.sweep(ports)
            assert_no_healthy_part_is_blamed_alone(found, ports, fabric, schedule.matrix)


def test_two_of_four_ports_that_die_in_mid_sweep_are_each_named_alone():
    ports = ports_of(4)
    for two in combinations(ports, 2):
        _, found = Fabric(dict.fromkeys(two, Fault(lifetime=2))).sweep(ports)
        assert [each.finding.part for each in found] == list(map(str, two))


def test_one_brief_failure_names_both_ports_unless_a_counter_shows_whose_link_fell():
    ports, once = ports_of(4), (True,) + (False,) * 99
    [both] = Fabric({ports[1]: Fault(down=once)}).sweep(ports)[1]
    assert (both.finding.part, "at times" in both.finding.summary) == ("n0/nic0 and n1/nic0", True)
    for fleet in (ports, ports[:2]):
        [one] = Fabric({ports[1]: Fault(down=once, counted=True)}).sweep(fleet)[1]
        assert one.finding.part == "n1/nic0"


def test_a_port_that_dies_between_rails_is_no_missing_route():
    ports = ports_of(4, rails=2)
    _, found = Fabric({ports[3]: Fault(lifetime=4)}).sweep(ports, cross_rail=True)
    assert [each.finding.part for each in found] == ["n1/nic1"]


@settings(max_examples=100, deadline=None)
@given(fleets(), st.integers(0, 19), st.integers(1, 5))
def test_a_host_that_is_lost_in_any_round_puts_no_blame_on_healthy_ports(fleet, host, lost_in):
    ports, faults = fleet
    fabric = Fabric(faults)
    schedule, found = fabric.sweep(ports, losses={lost_in: [f"n{host}"]})
    assert_no_healthy_part_is_blamed_alone(found, ports, fabric, schedule.matrix)
