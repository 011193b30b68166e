"""--strict fails what a machine could have covered, and never what is for another kind of machine."""

import pytest

from hva.gate.judge import judge
from hva.gate.plan import make_plan
from hva.gate.policy import parse_policy
from hva.kit.needs import lacks_by_design
from hva.model.environment import Environment, RdmaDevice
from hva.model.facts import RankSlot
from hva.model.result import Result
from hva.model.settings import Settings
from hva.model.spec import CheckSpec
from support.host import healthy

SLOT, STRICT = RankSlot(rank=0, host="h", worker_index=0), Settings(strict=True)


def entry_for(category, environment, outcome="na", unmet=None, rows=None):
    spec, policy = CheckSpec(id="c", category=category), rows and parse_policy(rows.encode(), "p")
    (step,) = make_plan([spec], policy, {SLOT: environment}, {("c", SLOT): unmet} if unmet else {}, STRICT).steps
    return judge(step, {slot: Result(outcome, "why") for slot in step.slots}, STRICT, "hip")


def over(link_layer):
    return Environment(rdma_devices=(RdmaDevice(device="mlx5_0", link_layer=link_layer),))


@pytest.mark.parametrize(
    ("category", "environment", "fails"),
    [
        ("host/amd", Environment(gpu_vendor="nvidia"), False),
        ("host/amd", Environment(gpu_vendor="amd"), True),
        ("host/amd", Environment(), True),
        ("host/nvidia", Environment(gpu_vendor="amd"), False),
        ("host/nvidia", Environment(gpu_vendor="nvidia"), True),
        ("host/pcie", Environment(gpu_vendor="nvidia"), True),
        ("host/roce", over("InfiniBand"), False),
        ("host/roce", over("Ethernet"), True),
        ("host/roce", over(None), True),
    ],
)
def test_a_host_check_that_sees_nothing_fails_only_where_it_belongs(category, environment, fails):
    entry = entry_for(category, environment)
    assert (entry.gate_fail, entry.not_covered) == (fails, "why")
    assert entry_for(category, environment, "fail").gate_fail


@pytest.mark.parametrize(("rows", "status"), [(None, "na"), ("*,MUST_PASS,applies", "na"), ("c,MUST_PASS", "fail")])
def test_only_a_row_can_demand_another_vendors_check(rows, status):
    assert entry_for("gpu/x", Environment(), unmet=lacks_by_design("it is for HIP"), rows=rows).status == status


@pytest.mark.parametrize(("vendor", "other"), [("amd", "nvidia"), ("nvidia", "amd")])
def test_a_healthy_host_passes_the_host_checks_of_both_vendors(hva, vendor, other):
    healthy(vendor).save(hva.folder / "node")
    run = hva("--sysroot", "node", "--strict", "--filter-category", "host/*")
    statuses = {entry["status"] for entry in run.checks.values() if entry["category"] == f"host/{other}"}
    assert statuses == {"na"}, run
