"""The reasoning about a failed collective, without running anything."""

import random
from signal import SIGKILL, SIGSEGV

import pytest
from msgspec.structs import replace

from hva.diagnose.blame import blame
from hva.diagnose.case import End
from hva.diagnose.collective import FailedCollective, known_cause, unexplained_checks
from hva.diagnose.layers import LAYERS, LayerSearch
from hva.diagnose.paths import path_across_rails, paths_to_test, worst_path
from hva.diagnose.table import causes_by_code, finding
from hva.model.collective import Route
from hva.model.parts import Part, path_between
from hva.model.result import Result
from hva.model.spec import CheckSpec

PEERS = Route(network="IB", plugin="", transports=("P2P",))
FABRIC = Route(network="IBext", plugin="IBext", transports=("P2P", "NET"), gpudirect=True, nvls=False)
WRONG = Result("fail", "4 bytes differ", failed_by="comparison")
PARTNER = Result("fail", "rank 1 failed", failed_by="partner")


def failed(route=PEERS, hosts=1, second=WRONG, uses=(), api="cuda", **fields):
    """Two ranks on each host, of which the second failed first."""
    ends = [End(f"n{host}", f"mlx5_{gpu}", str(gpu), api=api) for host in range(hosts) for gpu in range(2)]
    results = [replace(second if member == 1 else PARTNER, route=route, **fields) for member in range(len(ends))]
    return FailedCollective(CheckSpec(id="sum", category="collective/x", uses=("collective", *uses)), results, ends)


def port(host, rail=0):
    return Part("nic", f"n{host}", f"mlx5_{rail}")


def searched(case, passes):
    search, runs = LayerSearch.of(case), []
    while (settings := search.next_settings()) is not None:
        runs.append(settings)
        search.record(passes(dict(settings)))
    return search, runs


def named(case, passes=lambda settings: False):
    found = blame(case, searched(case, passes)[0])
    return found.part, found.cause


@pytest.mark.parametrize(
    ("case", "layers"),
    [
        (failed(), "NVLS_ENABLE P2P_DISABLE"),
        (failed(api="hip"), "P2P_DISABLE"),
        (failed(replace(PEERS, transports=("SHM",))), "SHM_DISABLE"),
        (failed(None), "NVLS_ENABLE NET_PLUGIN SHM_DISABLE P2P_DISABLE"),
        (failed(None, uses=["nic"]), "NET_GDR_LEVEL NET_PLUGIN NET"),
        (failed(FABRIC, 2), "NET_GDR_LEVEL NET_PLUGIN P2P_DISABLE NET"),
        (failed(replace(FABRIC, gpudirect=False, plugin=""), 2), "P2P_DISABLE NET"),
        (failed(Route(network="Socket", plugin="", transports=("NET",)), 2), ""),
    ],
)
def test_only_layers_that_the_route_may_have_used_are_taken_away(case, layers):
    _, runs = searched(case, lambda settings: False)
    assert [name.removeprefix("NCCL_") for ((name, _),) in runs] == layers.split()


def test_each_layers_remedy_has_its_setting():
    assert [layer for layer in LAYERS if layer.setting not in causes_by_code()[layer.cause].remedy] == []


def test_the_narrowest_layer_that_helps_is_named():
    assert named(failed(), bool) == ("n0/NVLink SHARP", "collective-fails-with-nvls")
    assert named(failed(), lambda env: "NCCL_P2P_DISABLE" in env) == ("n0/peer access", "collective-fails-with-p2p")
    assert named(failed(FABRIC, 2), bool) == ("GPUDirect RDMA", "collective-fails-with-gpudirect")
    assert named(failed(FABRIC, 2, suspects=(3,)), bool)[0] == "n1/GPUDirect RDMA"


def test_a_failure_that_went_away_names_no_layer():
    search, runs = searched(failed(), lambda settings: True)
    assert (search.culprit, search.intermittent, len(runs)) == (None, True, 2)
    assert searched(failed(rerun=Result("pass")), bool)[1] == []


@pytest.mark.parametrize("share", [0.2, 0.5, 0.8])
def test_a_failure_by_chance_seldom_names_a_layer(share):
    chance, case = random.Random(1), failed(FABRIC, 2)
    culprits = [searched(case, lambda settings: chance.random() > share)[0].culprit for _ in range(400)]
    assert culprits.count(None) >= 0.85 * len(culprits)


def test_a_run_that_did_not_take_place_clears_nothing():
    search, _ = searched(failed(), lambda settings: None)
    assert (search.culprit, search.cleared) == (None, [])


def test_if_nothing_helps_the_suspects_are_named_and_not_who_failed_first():
    assert named(failed(suspects=(0,))) == ("n0/GPU 0", "collective-rank-at-fault")
    assert named(failed()) == named(failed(suspects=(0, 1))) == ("n0", "unknown")
    assert named(failed(FABRIC, 2)) == ("the fabric", "unknown")


def test_a_suspect_is_a_hypothesis_until_a_second_run_names_it_too():
    once, twice = failed(suspects=(0,)), failed(suspects=(0,), rerun=replace(WRONG, suspects=(0,)))
    assert [blame(each, LayerSearch([])).evidence for each in (once, twice)] == ["hypothesis", "observed"]


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (Result("fail", synth="crash", signal=SIGSEGV), "collective-library-broken"),
        (
            Result("fail", failed_by="call", call="ncclAllReduce", error="ncclInternalError"),
            "collective-library-broken",
        ),
        (Result("fail", synth="crash", signal=SIGKILL), "unknown"),
        (Result("fail", synth="crash", signal=SIGSEGV, failed_by="comparison"), "unknown"),
        (Result("fail", failed_by="call", call="ncclAllReduce", error="ncclRemoteError"), "unknown"),
    ],
)
def test_the_library_is_blamed_only_for_its_own_crash_or_refusal(failure, cause):
    assert named(failed(second=failure))[1] == cause


def test_a_primitives_finding_explains_only_a_group_that_uses_its_parts():
    mtu = finding("path-mtu", path_between(port(0), port(1)), "lost")
    gpu = finding("gpu-corrupts-data", Part("gpu", "n1", "1"), "wrong")
    assert known_cause(failed(FABRIC, 2), [mtu, gpu]) == mtu
    assert known_cause(failed(FABRIC, 2, suspects=(3,)), [mtu, gpu]) == gpu
    assert known_cause(failed(), [mtu, gpu, finding("port-down", port(0), "down")]) is None
    assert known_cause(failed(replace(FABRIC, nics=("mlx5_1:1",)), 2), [mtu]) is None


def test_a_warning_or_a_fault_that_only_slows_it_explains_nothing():
    gpu = Part("gpu", "n0", "1")
    others = [finding("pcie-downtrained", gpu, "x8"), finding("acs-redirect", gpu, "on", severity="warning")]
    others.append(finding("nvidia-peermem-missing", Part("host", "n0"), "no module"))
    assert known_cause(failed(FABRIC, 2), others) is None
    assert unexplained_checks(failed(), {others[0]: "links", finding("unknown", gpu, "odd"): "copy"}) == ["copy"]


def test_paths_stay_on_their_rail_and_give_each_port_two_partners():
    ports = [port(host, rail) for host in range(5) for rail in range(2)]
    paths = paths_to_test(ports)
    assert all(one.device == other.device for one, other in paths)
    assert {sum(each in path for path in paths) for each in ports} == {2}
    assert path_across_rails(ports) == [(port(0, 0), port(1, 1))]


def test_ports_of_one_host_or_of_other_names_meet_each_other():
    assert paths_to_test([port(0, 0), port(0, 1)]) == [(port(0, 0), port(0, 1))]
    assert paths_to_test([port(0, 0), port(1, 1)]) == [(port(0, 0), port(1, 1))]
    assert paths_to_test([port(0)]) == paths_to_test([]) == path_across_rails([port(0, 0), port(0, 1)]) == []


@pytest.mark.parametrize(
    ("hosts", "bad", "part"),
    [(2, {1}, "n0/mlx5_0 <-> n1/mlx5_0"), (3, {1}, "n1/mlx5_0"), (4, {0, 1, 2, 3}, "n0/mlx5_0 <-> n1/mlx5_0")],
)
def test_a_port_is_named_only_if_its_partners_work_with_others(hosts, bad, part):
    lossy = set(map(port, bad))
    paths = paths_to_test([port(host) for host in range(hosts)])
    found = {path: finding("path-mtu", path_between(*path), "lost") if lossy & set(path) else None for path in paths}
    assert worst_path(found).part == part
    assert worst_path(dict.fromkeys(paths)) is None
