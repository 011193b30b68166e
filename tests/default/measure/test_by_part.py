import msgspec
import pytest
from msgspec.structs import replace

from hva.measure import host_changes as changes
from hva.measure.by_part import Parts
from hva.measure.host_changes import host_changes
from hva.measure.outcomes import outcomes_of
from hva.model.fleet import Fleet
from hva.model.inventory import Card
from hva.model.metric import Metric, Receipt
from hva.model.parts import Part
from hva.model.report import Report
from support import reports as rocm
from support.hosts_and_parts import ADDRESSES, check, found, gpu, host_of, nic_card, report, result


def of_rocm(entry):
    document = rocm.document(entry)
    [node] = document["nodes"]
    node["environment"]["rdma_devices"][0]["vendor_id"] = "0x1dd8"
    return msgspec.convert(document | {"nodes": [node, node | {"host": "node2", "rank": 1}]}, Report)


def states(run):
    return {str(part): each.state for part, each in outcomes_of(Parts(run), run.tests[0]).listed.items()}


def figures(run):
    return [(str(each.part), each.metric.name, each.flat_name) for each in Parts(run).figures(run.tests[0])]


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("", "b"),
        ("GPU 1", "b/GPU 0000:2a:00.0"),
        ("GPU 7", "b/GPU 7"),
        ("GPU 0 + mlx5_0", "b/GPU 0000:18:00.0 + mlx5_0"),
        ("GPU 1 to GPU 0", "b/GPU 0000:2a:00.0 to GPU 0000:18:00.0"),
    ],
)
def test_a_gpu_is_named_by_its_address(device, name):
    assert str(Parts(report()).named(1, device)) == name


def test_a_port_and_a_partition_are_on_their_card():
    parts = Parts(report(inventory={"a": host_of(nic_card(1))}))
    assert parts.card(Part("nic", "a", "mlx5_1:2")) == nic_card(1)
    assert parts.card(Part("gpu", "b", "0000:2a:00.3")).bdf == parts.card(Part("gpu", "b", "1")).bdf == ADDRESSES[1]
    assert parts.card(Part("nic", "a", "mlx5_10")) is parts.card(Part("host", "a")) is None


def test_a_figure_has_its_part_and_both_its_names():
    run = report(check(result("pass", 0, "GPU 0", 1), result("pass", 0, "GPU 1", 2), result("pass", 1, "GPU 0", 3)))
    assert figures(run) == [
        (str(gpu("a", 0)), "copy", "copy"),
        (str(gpu("a", 1)), "copy", "gpu1.copy"),
        (str(gpu("b", 0)), "copy", "rank1.copy"),
    ]
    flat = of_rocm(rocm.entry("c", perf=rocm.perf("bw", [1]) | rocm.perf("rank1.bw", [2])))
    assert figures(flat) == [("node1", "bw", "bw"), ("node2", "bw", "rank1.bw")]


@pytest.mark.parametrize(("span", "name"), [("host", "a/8 GPUs"), ("cluster", "8 GPUs")])
def test_a_collectives_figure_is_of_its_group(span, name):
    metric = Metric.of("busbw", "GB/s", [1], receipt=Receipt(span=span, device="8 GPUs"))
    assert figures(report(check(result("pass", 0, "GPU 0", metrics=(metric,))))) == [(name, "busbw", "busbw")]


def test_a_sweep_has_a_figure_for_each_port_that_it_measured():
    parts = Parts(report(fleet=Fleet(bandwidth={"a": {"mlx5_0": 48.5, "mlx5_1": 0}})))
    assert [(str(each.part), each.metric.median) for each in parts.sweep_figures()] == [("a/mlx5_0", 48.5)]


def test_a_rank_that_lost_its_partner_is_not_at_fault():
    assert states(report(check(result("fail", 0, failed_by="partner"), result("fail", 1)))) == {
        "a": "blocked",
        "b": "fail",
    }


def test_the_diagnosis_says_who_is_at_fault_and_not_who_saw_it():
    saw = result("fail", 0, "mlx5_0", findings=(found(Part("nic", "b", "mlx5_0:1")),))
    run = report(check(saw, result("fail", 1, "mlx5_0", failed_by="partner")))
    assert states(run) == {"a/mlx5_0": "blocked", "b/mlx5_0": "fail"}


def test_the_witness_of_a_collectives_failure_is_not_at_fault():
    both = (result("fail", 0, f"GPU {n}", failed_by="comparison", group="") for n in (0, 1))
    run = report(check(*both), findings=(found(gpu("a", 1), checks=("c",)),))
    assert states(run) == {str(gpu("a", 0)): "blocked", str(gpu("a", 1)): "fail"}


def test_a_check_of_all_ports_fails_on_those_that_it_names():
    assert states(report(check(result("fail", failed_ports=("mlx5_3",))))) == {"a": "blocked", "a/mlx5_3": "fail"}


def test_an_allowed_known_failure_is_told_apart():
    assert states(report(check(result("fail"), check_class="known_failure", gate_fail=False))) == {"a": "known"}


def test_rocms_suite_gives_the_worst_of_each_hosts_ranks():
    entry = rocm.entry("c", "fail") | {"reduced_from": {"0": "pass", "1": "fail", "2": "none", "x": "fail"}}
    assert states(of_rocm(entry)) == {"node1": "pass", "node2": "fail"}


@pytest.mark.parametrize(("failed_by", "state"), [("call", "pass"), ("partner", "blocked")])
def test_the_results_that_a_fleet_omits_are_passes_unless_partners_failed(failed_by, state):
    run = report(check(result("fail", failed_by=failed_by), omitted_results=9))
    assert outcomes_of(Parts(run), run.tests[0]).omitted.state == state


ONE, TWO = nic_card(1), nic_card(2)


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ((TWO, ONE), []),
        ((ONE, nic_card(2, id="", firmware="", bdf="")), []),
        ((ONE, nic_card(2, id="0000:0000")), []),
        ((), []),
        ((ONE, nic_card(2, firmware="28.39")), [changes.FirmwareChanged]),
        ((ONE, nic_card(2, id="new")), [changes.CardSwapped]),
        ((ONE,), [changes.CardGone]),
        ((ONE, TWO, nic_card(3)), [changes.CardAdded]),
        ((nic_card(1, id=TWO.id), nic_card(2, id=ONE.id)), [changes.CardMoved] * 2),
        ((nic_card(2, device="mlx5_1"),), [changes.CardMoved, changes.CardGone]),
    ],
)
def test_a_card_is_followed_by_its_id_and_else_by_its_place(cards, expected):
    assert list(map(type, host_changes(host_of(ONE, TWO), host_of(*cards)))) == expected


def test_a_running_host_that_lists_no_card_has_lost_them():
    assert host_changes(host_of(ONE), host_of(boot_id="x")) == [changes.CardGone(ONE)]


def test_a_gpu_whose_address_was_unknown_has_not_moved():
    assert host_changes(host_of(Card(kind="gpu", device="0")), host_of(Card(kind="gpu", device="a.0", bdf="a.0"))) == []


def test_only_a_version_that_both_sides_know_can_change():
    before = host_of(versions={"kernel": "6.8", "bios": "1"}, chassis_serial="A")
    after = host_of(versions={"kernel": "6.9", "nccl": "2"}, chassis_serial="B")
    assert host_changes(before, after) == [
        changes.VersionChanged("kernel", "6.8", "6.9"),
        changes.ChassisSwapped("A", "B"),
    ]


@pytest.mark.parametrize(
    ("before", "after", "boot", "expected"),
    [
        ({}, {"x": 3}, "1", [(3, False)]),
        ({"x": 3}, {"x": 10}, "1", [(7, False)]),
        ({"x": 3}, {"x": 10}, "2", [(7, True)]),
        ({"x": 9}, {"x": 2}, "2", [(2, True)]),
        ({"x": 9}, {"x": 9}, "2", []),
        ({"x": 9}, {}, "2", []),
        (None, {"x": 9}, "1", []),
        ({"x": 9}, None, "1", []),
    ],
)
def test_a_counter_has_risen_by_the_least_that_both_readings_allow(before, after, boot, expected):
    sides = host_of(replace(ONE, counters=before), boot_id="1"), host_of(replace(ONE, counters=after), boot_id=boot)
    assert [(each.rise, each.restarted) for each in host_changes(*sides)] == expected


def test_the_counters_of_a_swapped_card_are_not_compared():
    sides = host_of(nic_card(1, counters={})), host_of(nic_card(1, id="new", counters={"x": 5}))
    assert list(map(type, host_changes(*sides))) == [changes.CardSwapped]
