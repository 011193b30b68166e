"""Where real providers differ from Soft-RoCE, going by the sources of Linux and rdma-core."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import hva
from hva.agent.catalogue import load_builtin
from hva.checks.verbs import device
from hva.checks.verbs.connection import expect_as_told
from hva.checks.verbs.datagrams import expect_source
from hva.checks.verbs.device import spare_ports
from hva.checks.verbs.one_sided import data_lands_first
from hva.checks.verbs.refusals import draining_shared_queue_raises_an_event, each_mistake_has_its_own_status
from hva.drivers.verbs.constants import Opcode, WcOpcode
from hva.drivers.verbs.structs import Wc
from hva.drivers.verbs.tables import VERBS
from hva.gate.policy import parse_policy
from hva.kit.check import REGISTRY
from hva.kit.execute import execute
from hva.kit.outcomes import Mismatch
from hva.kit.trial import Trial
from hva.kit.verbs import Endpoint, Qp, Shape, write
from hva.kit.verbs.needs import ATOMICS, MLX5_NIC, READS, SRQS
from hva.kit.verbs.nic import USABLE_NIC, nic_port_of
from hva.model.facts import RankSlot
from hva.model.settings import Config, Settings
from hva.placement.rails import fabric_of
from hva.placement.ranks import place
from support.stand_in import address_of, stand_in
from support.sysfs import V2, Tree, node

MLX5, BNXT_RE, IONIC = 0x02C9, 0x14E4, 0x1DD8
MTU_256, MTU_4096 = 1, 5
IWARP, UNSPECIFIED = 1, 4
INITIATOR = SimpleNamespace(is_initiator=True, exchange=lambda value: value, barrier=lambda: None)


@pytest.fixture
def first_chain(scripted, monkeypatch):
    """Runs a check's body up to its first requests, and gives those."""
    chain = []

    def stop(qp, *works):
        chain.extend(works)
        raise Mismatch("posted")

    def run(body):
        assert scripted.run(body).reason == "posted"
        return chain

    monkeypatch.setattr(Qp, "run", stop)
    return run


@pytest.mark.parametrize(
    ("vendor", "ports", "held", "reason"),
    [
        (MLX5, 2, {}, ""),
        (IONIC, 1, {"port_num": 0}, ""),
        (BNXT_RE, 1, {"port_num": 0, "path_mtu": MTU_256}, ""),
        (MLX5, 2, {"port_num": 1}, "the queue pair's port is 1, expected 2"),
        (MLX5, 1, {"path_mtu": MTU_256}, "the queue pair's MTU is 256, expected 4096"),
        (BNXT_RE, 1, {"dest_qp_num": 8}, "the queue pair's destination is 8, expected 9"),
    ],
)
def test_a_queue_pair_is_held_only_to_what_its_driver_can_report(scripted, vendor, ports, held, reason):
    scripted.limits.vendor_id, scripted.limits.phys_port_cnt = vendor, ports
    scripted.held = {"dest_qp_num": 9, "path_mtu": MTU_4096, "port_num": 2} | held
    result = scripted.run(lambda nic: expect_as_told(nic.qp(), Endpoint(nic.port.address, number=9, psn=0)))
    assert (result.outcome, result.reason) == ("fail" if reason else "pass", reason)


@pytest.mark.parametrize(
    ("vendor", "seen", "outcome"),
    [(MLX5, 0x12345, "pass"), (MLX5, 0x2345, "fail"), (BNXT_RE, 0x2345, "pass"), (BNXT_RE, 0x2346, "fail")],
)
def test_only_bnxt_re_may_lose_the_top_byte_of_a_datagrams_source(scripted, vendor, seen, outcome):
    scripted.limits.vendor_id = vendor
    assert scripted.run(lambda nic: expect_source(nic, Wc(src_qp=seen), 0x12345)).outcome == outcome


@pytest.mark.parametrize("users", [None, "1"])
def test_mlx5_is_told_not_to_copy_small_sends_into_gpu_memory_with_the_cpu(scripted, monkeypatch, users):
    name = "MLX5_SCATTER_TO_CQE"
    monkeypatch.setenv(name, users) if users else monkeypatch.delenv(name, raising=False)
    scripted.run(lambda nic: (nic.qp(Shape(into_gpu=True)), nic.qp()))
    assert [environ.get(name) for environ in (*scripted.environs, os.environ)] == ["0", users, users]


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_flag_is_no_plain_write_which_adaptive_routing_lets_overtake_its_data(first_chain, in_memory):
    _, flag = first_chain(lambda nic: data_lands_first(nic, INITIATOR, in_memory))
    assert flag.opcode in (Opcode.ATOMIC_FETCH_AND_ADD, Opcode.RDMA_WRITE_WITH_IMM)


def test_the_write_behind_a_refused_one_has_no_bytes_that_could_overtake_it(first_chain):
    _, flushed = first_chain(lambda nic: each_mistake_has_its_own_status(nic, INITIATOR))
    assert flushed.local == ()


def test_a_shared_queue_is_armed_in_the_way_that_bnxt_re_needs(scripted, first_chain, monkeypatch):
    """Its driver enables the event only for a queue that is made with a limit. Its provider arms at the next post."""
    steps = []
    functions = {
        "create_srq": lambda pd, init: steps.append(("create", init[0].attr.srq_limit)) or 4,
        "modify_srq": lambda srq, attributes, mask: steps.append(("modify", attributes[0].srq_limit)) or 0,
        "destroy_srq": lambda srq: 0,
    }
    stand_in(VERBS, functions, monkeypatch.setattr)
    scripted.context.ops.post_srq_recv = address_of(VERBS, "post_srq_recv", lambda *_: steps.append("post") or 0)
    first_chain(draining_shared_queue_raises_an_event)
    assert (steps[0], steps[-2:]) == (("create", 8), [("modify", 8), "post"])


@pytest.mark.parametrize("transport", [IWARP, UNSPECIFIED])
def test_iwarp_and_efa_are_not_covered_rather_than_broken(scripted, monkeypatch, transport):
    scripted.device.transport_type, answers = transport, []
    monkeypatch.setattr("hva.kit.verbs.nic.Root", node(gpus=1).root)
    scripted.run(lambda nic: answers.append(USABLE_NIC.judge(nic.trial)))
    assert [(each.kind, each.reason) for each in answers] == [("hardware", "ib0 is neither InfiniBand nor RoCE")]


@pytest.mark.parametrize("lacking", [READS, ATOMICS, SRQS], ids=lambda need: need.name)
def test_what_the_mi450s_nic_lacks_is_ruled_out_for_every_check_that_uses_it(lacking):
    """AMD rules these out by policy, so the NIC's attributes can't be relied on to do it."""
    load_builtin()
    file = Path(hva.__file__).parent / "policy/mi450_ionic.csv"
    policy = parse_policy(file.read_bytes(), file.name)
    users = [name for name, check in REGISTRY.items() if lacking.name in check.spec.needs]
    users = [name for name in users if MLX5_NIC.name not in REGISTRY[name].spec.needs]
    # A walk reads wherever the attributes allow it.
    users += [name for name in REGISTRY if name.startswith("nic_walk") and lacking is READS]
    assert {name: policy.rows_for(name)[0].check_class for name in users} == dict.fromkeys(users, "na")
    assert users


@pytest.mark.parametrize(
    ("without_roce", "nics", "spare"),
    [("storage", (), ["storage"]), ("storage", ("mlx5_*", "storage"), []), ("mlx5_1", (), [])],
)
def test_a_port_with_roce_off_escapes_the_loopback_only_if_no_job_needs_it(without_roce, nics, spare):
    tree = node(gpus=2)
    tree.nic("storage")
    tree.port(without_roce, gids={})
    assert list(map(str, spare_ports(fabric_of(tree.facts(), Config(nics=nics))))) == spare


def loopbacks(monkeypatch, tree, broken, steps=None, **config):
    """The result of the loopback on every port, where that of one port fails."""

    def start_loopback(nic, rail):
        def finish(since):
            steps.append(("wait", since))
            if str(rail) == broken:
                raise Mismatch("no way")

        steps.append(("post", None))
        return finish

    steps = [] if steps is None else steps
    monkeypatch.setattr(device, "_start_loopback", start_loopback)
    facts, settings = tree.facts(), Settings(config=Config(**config))
    trial = Trial(
        "", settings, facts, RankSlot(rank=0, host="node", worker_index=0, placement=place(facts, settings, 0))
    )
    nic = SimpleNamespace(trial=trial, sysfs=nic_port_of(trial))
    return execute(lambda _: device.every_active_port_carries_a_loopback(nic), trial)


@pytest.mark.parametrize(
    ("card", "port", "nics", "outcome"),
    [
        ({"vendor": 0x14E4}, {}, (), "pass"),
        ({}, {"gids": {1: ("fe80::1", V2)}}, (), "pass"),
        ({}, {}, (), "pass"),
        ({"vendor": 0x14E4}, {}, ("mlx5_*", "other"), "fail"),
    ],
)
def test_a_failed_loopback_only_warns_on_a_card_that_is_no_rail(monkeypatch, card, port, nics, outcome):
    tree = node(gpus=2)
    tree.nic("other", **card)
    tree.port("other", **port)
    result = loopbacks(monkeypatch, tree, "other", nics=nics)
    warnings = [(each.part, each.severity) for each in result.findings]
    assert (result.outcome, warnings) == (outcome, [("node1/other", "warning")] * (outcome == "pass"))
    assert result.reason == ("mlx5_0, mlx5_1" if outcome == "pass" else "other: no way")


def test_all_ports_write_before_any_is_waited_for_and_share_one_deadline(monkeypatch):
    steps = []
    assert loopbacks(monkeypatch, node(gpus=3), "mlx5_0", steps).reason == "mlx5_0: no way"
    assert [step for step, _ in steps] == ["post"] * 3 + ["wait"] * 3
    assert len(set(steps[3:])) == 1


@pytest.mark.parametrize(("completes", "outcome"), [(True, "pass"), (False, "fail")])
def test_a_request_whose_time_has_run_out_meanwhile_is_looked_at_once(scripted, completes, outcome):
    def body(nic):
        posted = nic.qp().post(write(nic.region(8), nic.region(8).remote))
        if completes:
            scripted.complete(0, opcode=WcOpcode.RDMA_WRITE)
        posted.wait(since=time.monotonic() - 3600)

    assert scripted.run(body, completion_timeout_s=3000).outcome == outcome


def test_a_failed_loopback_fails_on_a_gpus_own_nic_whatever_its_model(monkeypatch):
    tree = node(gpus=2)
    tree.put(tree.nics["mlx5_1"].folder, device="0x101d")
    assert loopbacks(monkeypatch, tree, "mlx5_1").outcome == "fail"


def test_without_a_gpu_to_tell_which_card_is_the_fabric_every_loopback_must_work(monkeypatch):
    tree = Tree()
    tree.nic("bnxt_re0", vendor=0x14E4), tree.nic("mlx5_0")
    assert loopbacks(monkeypatch, tree, "mlx5_0").outcome == "fail"
