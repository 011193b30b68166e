"""The real planner and blame, over simulated outcomes."""

import cProfile
import pstats
import random
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hva.fleet.findings import crossing_attributions, gpu_attributions, path_attributions, speed_findings
from hva.fleet.planner import Rate, Side
from support.fleet import ports_of, swept

FAULTS = [(flow, ways) for flow in ("lost", "large-lost", "corrupt") for ways in ("s", "r", "sr")]
WAYS = {"s": "doesn't send", "r": "doesn't receive", "sr": "doesn't send or receive"}


def with_faults(faults):
    def side(port, partner):
        for end, way in ((port, "s"), (partner, "r")):
            if end in faults and way in faults[end][1]:
                return faults[end][0]
        return "works"

    return side


def parts_of(sweep):
    return [each.finding.part for each in path_attributions(sweep.matrix, {})]


@pytest.mark.parametrize("leaf", [0, 16])
@pytest.mark.parametrize("seed", range(8))
def test_two_percent_of_bad_ports_are_named_exactly_in_six_rounds(seed, leaf):
    rng = random.Random(seed)
    ports = ports_of(16 * rng.randint(8, 16), rails=2, leaf=leaf)
    faults = {port: rng.choice(FAULTS) for port in rng.sample(ports, len(ports) // 50)}
    sweep = swept(ports, with_faults(faults), seed=seed)
    found = path_attributions(sweep.matrix, {})
    assert sorted(port for each in found for port in each.ports) == sorted(faults)
    for finding, (port, *_), _ in found:
        assert finding.part in (str(port), port.host)
        if finding.part == str(port) and faults[port][0] != "corrupt":
            assert finding.summary.startswith(
                f"{port.nic} {WAYS[faults[port][1]]}{' large' * ('large' in faults[port][0])} packets,"
            )
    assert sweep.round_count <= 6
    assert all(len(sweep.matrix.healthy_partners(port)) >= 2 for port in ports)
    assert sweep.without_distant_partner() == []


@settings(max_examples=150)
@given(st.data(), st.integers(2, 24), st.sampled_from([0, 1, 3, 4]), st.integers(0, 99))
def test_however_much_is_broken_no_healthy_port_is_named_alone_and_no_broken_one_is_missed(data, hosts, leaf, seed):
    ports = ports_of(hosts, leaf=leaf)
    faults = data.draw(st.dictionaries(st.sampled_from(ports), st.sampled_from(FAULTS)))
    found = path_attributions(swept(ports, with_faults(faults), seed=seed).matrix, {})
    assert {port for each in found for port in each.ports} >= set(faults)
    for finding, charged, _ in found:
        assert set(charged) <= set(faults) or "can't separate" in finding.summary
    if not leaf and hosts <= 16 and hosts - len(faults) >= 2:
        assert sorted(each.finding.part for each in found) == sorted(map(str, faults))


@settings(max_examples=60)
@given(st.integers(2, 12), st.sampled_from([0, 4]), st.integers(0, 999), st.floats(0, 0.6))
def test_a_failure_at_random_is_never_passed_over(hosts, leaf, seed, share):
    rng, failed = random.Random(seed), []

    def side(port, partner):
        if rng.random() >= share:
            return "works"
        failed.append({port, partner})
        return "lost"

    found = path_attributions(swept(ports_of(hosts, leaf=leaf), side).matrix, {})
    charged = {port for each in found for port in each.ports}
    assert all(pair & charged for pair in failed)
    assert bool(found) == bool(failed)


@pytest.mark.parametrize("hosts", [3, 4, 7, 64, 257])
def test_a_healthy_port_meets_two_partners_and_one_is_behind_another_switch(hosts):
    ports = ports_of(hosts, leaf=2)
    sweep = swept(ports, with_faults({}))
    for port, results in sweep.matrix.results.items():
        partners = {each.partner for each in results}
        assert len(partners) >= 2
        assert any(partner.group != port.group for partner in partners)
    assert sweep.round_count <= 3


@pytest.mark.parametrize(("hosts", "rounds"), [(2, 1), (7, 7), (20, 19)])
def test_all_pairs_meet_once(hosts, rounds):
    ports = ports_of(hosts, rails=2)
    sweep = swept(ports, with_faults({}), all_pairs=True)
    assert (sweep.round_count, sweep.pair_count) == (rounds, hosts * (hosts - 1))


@pytest.mark.parametrize("leaf", [0, 8])
@pytest.mark.parametrize("share", [0.49, 1])
def test_the_work_grows_no_faster_than_the_fleet_when_much_of_a_rail_is_dead(share, leaf):
    def calls(hosts):
        ports = ports_of(hosts, leaf=leaf)
        faults = dict.fromkeys(ports[-int(hosts * share) :], ("lost", "sr"))
        with cProfile.Profile() as profile:
            parts_of(swept(ports, with_faults(faults)))
        return pstats.Stats(profile).total_calls

    assert calls(512) < 5 * calls(128)


def test_a_host_is_named_when_all_its_ports_fail():
    ports = ports_of(8, rails=4)
    assert parts_of(swept(ports, with_faults({port: ("lost", "sr") for port in ports if port.host == "n3"}))) == ["n3"]


def test_of_two_hosts_both_ends_are_named():
    ports = ports_of(2, rails=2)
    assert parts_of(swept(ports, with_faults({ports[1]: ("lost", "s")}))) == ["n0/nic1 and n1/nic1"]
    assert parts_of(swept(ports, with_faults(dict.fromkeys(ports[:2], ("lost", "s"))))) == ["n0 and n1"]


@pytest.mark.parametrize("seed", range(4))
def test_a_dead_uplink_names_its_switch_and_no_port(seed):
    def side(port, partner):
        return "lost" if (port.group == "leaf2") != (partner.group == "leaf2") else "works"

    assert parts_of(swept(ports_of(64, rails=2, leaf=8), side, seed=seed)) == ["switch leaf2"]


def test_a_dead_path_between_two_switches_names_both():
    def side(port, partner):
        return "lost" if {port.group, partner.group} == {"leaf0", "leaf3"} else "works"

    assert parts_of(swept(ports_of(16, leaf=4), side, all_pairs=True)) == ["switch leaf0 and switch leaf3"]


def test_the_ports_of_a_dead_switch_are_not_blamed_one_by_one():
    ports = ports_of(16, leaf=4)
    [(finding, *_)] = path_attributions(swept(ports, with_faults(dict.fromkeys(ports[4:8], ("lost", "sr")))).matrix, {})
    assert (finding.part, finding.cause) == ("n4/nic0 and n5/nic0 and n6/nic0 and n7/nic0", "ports-inseparable")
    assert "switch leaf1" in finding.summary


def test_a_gpu_is_named_with_its_direction_and_its_nic_is_not():
    ports = ports_of(9)
    sweep = swept(ports, lambda port, _: Side("works", ["receive"] if port == ports[4] else []))
    [(finding, *_)] = gpu_attributions(sweep, {})
    assert (finding.part, parts_of(sweep)) == ("n4/GPU 0", [])
    assert finding.summary.startswith("nic0 can't receive into the GPU's memory")


def test_a_gpu_that_fails_once_is_not_passed_over():
    ports = ports_of(4)
    sweep = swept(ports, lambda *pair: Side("works", ["send"] if pair == (ports[0], ports[1]) else []))
    assert [each.finding.part for each in gpu_attributions(sweep, {})] == ["n0/GPU 0 and n0/nic0 and n1/nic0"]


@pytest.mark.parametrize(("hosts", "rails"), [(2, 8), (5, 3), (16, 8)])
def test_every_two_rails_are_crossed(hosts, rails):
    sweep = swept(ports_of(hosts, rails), with_faults({}), cross_rail=True)
    crossed = {frozenset(port.rail for port in pair) for pair in sweep.crossings}
    assert crossed == set(map(frozenset, combinations((f"nic{rail}" for rail in range(rails)), 2)))
    assert list(crossing_attributions(sweep, {})) == []


def test_rails_without_a_route_are_named_and_their_ports_are_not():
    sweep = swept(
        ports_of(8, 3), lambda a, b: "lost" if {a.rail, b.rail} == {"nic0", "nic2"} else "works", cross_rail=True
    )
    assert [each.finding.part for each in crossing_attributions(sweep, {})] == ["rail nic0 and rail nic2"]
    assert parts_of(sweep) == []


def slow_parts(ports, rate, kind=""):
    sweep = swept(ports, lambda port, partner: Side("works", (), Rate(rate(port, partner), kind, 50.0)))
    return {(finding.part, finding.cause) for finding in speed_findings(sweep, 0.5, "warning")}


@pytest.mark.parametrize("seed", range(6))
def test_slow_ports_are_found_among_noise_and_their_partners_are_not_blamed(seed):
    rng, ports = random.Random(seed), ports_of(100)
    senders, receivers = rng.sample(ports[:50], 3), rng.sample(ports[50:], 3)

    def rate(port, partner):
        return rng.gauss(47, 0.7) * (0.4 if port in senders else 0.7 if partner in receivers else 1)

    assert slow_parts(ports, rate) == {(str(port), "slower-than-siblings") for port in (*senders, *receivers)}


def test_a_fleet_that_is_slow_throughout_is_one_finding():
    assert slow_parts(ports_of(32, 2), lambda *_: 12.0) == {("the fleet", "slow-for-its-link")}
    assert slow_parts(ports_of(32, 2), lambda *_: 47.0) == set()


def test_a_port_that_dies_in_a_burst_is_described_by_what_it_does_afterwards():
    ports = ports_of(4)

    def side(*way):
        return "lossy" if set(way) == set(ports[:2]) else "lost" if way[1] == ports[0] else "works"

    [(finding, *_)] = path_attributions(swept(ports, side).matrix, {})
    assert finding.summary.startswith("nic0 doesn't receive packets, with ")
