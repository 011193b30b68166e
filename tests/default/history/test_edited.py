"""A report says some things twice, under ROCm's keys and under hva's own. A tool may edit only one."""

import pytest
from msgspec.structs import replace

from hva.measure.by_part import Parts
from hva.measure.compare import compare
from hva.model.environment import Environment, GpuDevice, RdmaDevice
from hva.model.inventory import Card
from hva.model.result import Result
from hva.views.comparison import caveats
from support.histories import bad, changes, fleet_of, history, host, measured, monday, named, nic, port, week
from support.own_reports import entry


def seen(*guids, firmware=None, **more):
    nics = (
        RdmaDevice(device=f"mlx5_{n}", bdf=nic("", n).bdf, node_guid=guid, fw_ver=firmware)
        for n, guid in enumerate(guids)
    )
    return Environment(rdma_devices=tuple(nics), **more)


def test_a_card_is_followed_by_the_id_in_the_environment():
    def weekly(n, name):
        ill = name == "ab"[n]
        inventory = {name: host(nic("stale", serial="stale"))}
        return week(n, inventory, environment=seen("ill" if ill else "well"), findings=(bad(port(name)),) * ill)

    (found,) = history(weekly(n, name) for n in range(2) for name in "ab").failing
    assert [(part.host, part.id, part.serial) for part in found.parts] == [("b", "ill", "")]


def test_a_change_in_the_environment_alone_is_named():
    def weekly(n):
        now, inventory = "2" if n else "1", {"a": host(nic("x", firmware="1"), kernel="1")}
        return week(n, inventory, environment=seen("x", firmware=now, kernel=now), findings=(bad(port("a")),) * bool(n))

    (found,) = history(map(weekly, range(3))).failing
    assert changes(found) == [("kernel", "1", "2", monday(1)), ("firmware", "1", "2", monday(1))]


@pytest.mark.parametrize("guids", ["x", "xyz"])
def test_a_card_comes_and_goes_with_the_environment(guids):
    report = week(0, {"a": host(nic("x"), nic("y", 1))}, environment=seen(*guids))
    assert [card.id for card in Parts(report).hosts["a"].cards] == list(guids)


def test_a_mig_instance_and_a_software_nic_change_no_inventory():
    inventory = {"a": host(Card(kind="gpu", device="0000:04:00.0", bdf="0000:04:00.0", id="GPU-1", serial="7"))}
    instance = GpuDevice(ordinal=0, hip_ordinal=0, bdf="0000:04:00.0", uuid="MIG-2")
    environment = Environment(gpu_devices=(instance,), rdma_devices=(RdmaDevice(device="rxe0", node_guid="1"),))
    assert Parts(week(0, inventory, environment=environment)).hosts == inventory


@pytest.mark.parametrize("edited", ["perf", "results"])
@pytest.mark.parametrize("level", [48, 96])
def test_a_loss_in_either_copy_of_the_figures_is_found(edited, level):
    def weekly(n):
        slower = measured([level * (1 if n < 5 else 0.8)])
        return week(n, fleet_of(1), replace(measured([48]), **{edited: getattr(slower, edited)}))

    found = history(map(weekly, range(10)))
    assert [(str(each.parts[0]), each.since, each.loss) for each in found.slowing] == [("n0/mlx5_0", monday(5), 0.2)]
    assert found.series == 1


def test_flat_keys_that_no_result_has_are_of_the_results_device():
    def weekly(n):
        perf = {"bw.median": 48 * 0.98**n, "bw.unit": "GB/s"}
        return week(n, fleet_of(1), entry("x", results=(Result("pass", device="mlx5_0"),), perf=perf))

    assert named(history(map(weekly, range(10))).slowing) == [("part", "n0/mlx5_0")]


PASSES = tuple(Result("pass", rank=rank, device="mlx5_0") for rank in range(2))


@pytest.mark.parametrize(("words", "hosts"), [(["pass", "fail"], ["n1"]), (["pass", "pass"], ["n0", "n1"])])
def test_a_failed_status_counts_although_no_result_failed(words, hosts):
    check = entry("x", "fail", results=PASSES, reduced_from=dict(zip("01", words, strict=True)))
    found = history(week(n, fleet_of(2), check) for n in range(2))
    assert named(found.failing) == [("part", f"{name}/mlx5_0") for name in hosts]


def test_a_recovery_hides_no_failure_that_only_reduced_from_has():
    words = {"0": "fail", "1": "pass"}, {"0": "pass", "1": "fail"}
    before, after = (week(0, fleet_of(2), entry("x", "fail", results=PASSES, reduced_from=each)) for each in words)
    assert compare([before], [after], 0.1).regressions == 1


def test_a_comparison_says_that_the_copies_of_a_figure_differ():
    edited = replace(measured([48]), results=measured([24]).results)
    notes = [caveats([("r.json", week(0, fleet_of(1), each))]) for each in (measured([48]), edited)]
    assert notes == [[], ["warning: r.json has other figures in `results` than in `perf`, which count: write"]]
