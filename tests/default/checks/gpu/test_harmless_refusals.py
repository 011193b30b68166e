"""Refusals that stop no job leave a note, or a check not covered. The same refusal fails where a job would meet it."""

import pytest
from msgspec.structs import replace

from hva.agent.catalogue import load_builtin
from hva.kit.check import REGISTRY
from hva.kit.execute import execute
from hva.kit.faults import fail
from hva.kit.trial import Trial
from hva.model.facts import Placement, RankSlot
from hva.model.settings import Settings
from hva.model.topology import RdmaNic, Topology
from support.gpu import facts_of, injector_of

NUMA = "each_gpus_numa_node_gives_virtual_memory"
MAPPINGS = "Vmm_GpuDirectRDMACapable_MultiMap"
ADVICE = "Mem_Advise_Info"


@pytest.mark.parametrize(
    ("machine", "environment", "status", "why"),
    [
        ("no-host-numa", {}, "na", "/dev/shm"),
        ("numa-calls-forbidden", {}, "na", "CAP_SYS_NICE"),
        ("numa-node-empty", {"CUDA_VISIBLE_DEVICES": "1,3"}, "na", "/dev/shm"),
        ("numa-node-empty", {"NCCL_CUMEM_HOST_ENABLE": "0"}, "na", "NCCL_CUMEM_HOST_ENABLE=0"),
        ("numa-node-empty", {"NCCL_CUMEM_ENABLE": "0"}, "na", "NCCL_CUMEM_ENABLE=0"),
        ("numa-node-empty,version=12.4", {}, "na", "CUDA 12.6"),
        ("numa-node-empty,version=12.4", {"NCCL_CUMEM_HOST_ENABLE": "1"}, "fail", "cuMemCreate"),
        ("numa-node-empty,version=12.6", {}, "fail", "cuMemCreate"),
        ("numa-node-empty", {"CUDA_VISIBLE_DEVICES": "1,0"}, "fail", "cuMemCreate"),
        ("numa-node-empty", {"CUDA_VISIBLE_DEVICES": "0,2"}, "pass", "NUMA node 0"),
    ],
)
def test_numa_nodes_fail_only_where_nccl_would_get_memory_from_some_of_them(hva, machine, environment, status, why):
    flags = "--backend", "sim-cuda", "--set", "rerun_failed=false", "--filter", NUMA
    check = hva(*flags, env={"HVA_SIM_MACHINE": machine, **environment}).checks[NUMA]
    assert check["status"] == status, check
    assert why in check["reason"]


def result_of(name, backend="sim-cuda", nics=(), fault=None):
    load_builtin()
    facts = replace(facts_of(backend), topology=Topology(nics=nics))
    slot = RankSlot(rank=0, host="here", worker_index=0, placement=Placement(gpu=0))
    return execute(REGISTRY[name].body, Trial(name, Settings(max_bytes=1 << 14), facts, slot), injector_of(fault))


def test_a_sandbox_without_a_nic_passes_and_says_what_it_refused(monkeypatch):
    monkeypatch.setenv("HVA_SIM_MACHINE", "gvisor")
    mappings, advice = result_of(MAPPINGS), result_of(ADVICE)
    assert (mappings.outcome, advice.outcome) == ("pass", "pass")
    assert "no dma-buf" in mappings.reason
    assert "exported" not in mappings.reason
    assert "no advice: gVisor" in advice.reason


def test_a_refused_export_fails_beside_a_nic_even_if_the_rank_has_none(monkeypatch):
    monkeypatch.setenv("HVA_SIM_MACHINE", "gvisor")
    assert result_of(MAPPINGS, nics=(RdmaNic(name="efa_0"),)).call == "cuMemGetHandleForAddressRange"
    assert result_of(MAPPINGS, nics=(RdmaNic(name="mlx5_0", withheld_by="the container"),)).outcome == "pass"


@pytest.mark.parametrize("backend", ["sim-cuda", "sim-hip"])
def test_refused_advice_fails_outside_a_sandbox(backend):
    assert result_of(ADVICE, backend, fault=fail("advise")).failed_by == "call"


@pytest.mark.parametrize(("backend", "nth"), [("sim-hip", 1), ("sim-cuda", 2)])
def test_without_a_nic_only_cuda_may_refuse_an_export_and_only_from_the_start(backend, nth):
    assert result_of(MAPPINGS, backend, fault=fail("dmabuf_export", nth)).failed_by == "call"
