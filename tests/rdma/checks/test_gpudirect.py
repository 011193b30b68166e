"""Simulated GPU memory over the real verbs stack. A stand-in registers the dma-bufs."""

import os
from itertools import product

from hva.measure.perf_keys import parse
from support.rdma import DMABUF, ONCE, PAIR, SMALL, proofs

GPUDIRECT = ("--filter-category", "verbs/hip_mixed", *SMALL)
LOOPBACK = ("--hca", "rxe0", "--filter", "gpu_loopback_*", *SMALL, *ONCE)
DATA_DIRECT = "gpu_loopback__device__data_direct"
DRIVER_FLUSH = "running_kernel_sees_a_write_that_the_driver_flushed"
DMABUFS = ["dmabuf_v1", "dmabuf_v2_pcie"]
METRICS = {
    "vat_hipalloc_x_ibvreg__device__regmr": {"transfer.lat", "rank1.alloc_matrix.write_imm"},
    "vat_vmm_dmabuf_reg_not_regmr": {"vmm.dmabuf.write"},
    "vat_gpu_read_flush_after_recv": {"gdr.write", "gdr.read_flush"},
    "vat_gpu_mr_dereg_inflight": {"write_during_dereg.lat"},
    "vat_gpu_nic_coherence_streamwait_put_first": {"nic_to_gpu_observe.lat", "rank1.coherence.nic_put"},
    **{
        f"gpu_memory_sustains_{verb}s": {f"gpu.{verb}.{what}" for what in ("bw", "lat", "lat.p99")}
        for verb in ("write", "read", "send")
    },
}


def matrix(memories, routes):
    return {f"vat_hipalloc_x_ibvreg__{memory}__{route}" for memory, route in product(memories, routes)}


def test_on_hip_each_check_catches_its_faults_unless_hsa_refuses_the_export(forked):
    run = forked("prove", "--verbose", *PAIR, *GPUDIRECT, "--backend", "sim-hip", *DMABUF)
    assert run.code == 0, run
    refused = matrix(["host_default", "host_wc", "host_coherent", "host_noncoherent", "managed"], DMABUFS)
    assert proofs(run, "UNPROVEN") == refused | {DATA_DIRECT, DRIVER_FLUSH}
    assert len(proofs(run, "PROVEN")) == 23
    assert "s waiting for" not in run.stdout


def test_on_cuda_all_that_it_has_passes_and_is_measured(forked):
    run = forked(*PAIR, *GPUDIRECT, "--backend", "sim-cuda", *DMABUF, *ONCE, "--kind", "all", "--set", "perf_samples=3")
    assert run.code == 0, run
    lacking = matrix(["host_coherent", "host_noncoherent", "finegrain", "managed"], ["regmr", *DMABUFS])
    lacking |= matrix(["host_default", "host_wc"], ["dmabuf_v2_pcie"]) | {DATA_DIRECT}
    assert set(run.checks) - run.with_status("pass") == lacking
    assert run.report["gpudirect"]["host_wc"] == {"regmr": "works", "dmabuf_v1": "works", "dmabuf_v2_pcie": "untried"}
    assert run.checks["vat_gpu_nic_coherence_streamwait_cross_nic"]["reason"] == "through rxe1"
    for check, names in METRICS.items():
        assert {metric.name for metric in parse(run.checks[check]["perf"])} >= names, check
    results = [result for entry in run.checks.values() for result in entry["results"]]
    assert not any("withheld" in result for result in results)
    metrics = [metric for result in results for metric in result.get("metrics", ())]
    assert {each["name"] for each in metrics if "in C" not in each["receipt"]["timer"]} == {"nic_to_gpu_observe.lat"}


def test_the_flush_that_only_cuda_has_catches_its_faults(forked):
    flags = "--backend", "sim-cuda", "--device", "0", "--hca", "rxe0", "--filter", DRIVER_FLUSH
    run = forked("prove", *flags, *SMALL)
    assert (run.code, proofs(run, "PROVEN")) == (0, {DRIVER_FLUSH}), run


def test_with_peer_memory_alone_one_rank_tries_every_gpu(forked):
    run = forked(*LOOPBACK, "--backend", "sim-hip")
    assert run.code == 0, run
    assert len({result["device"] for result in run.checks["gpu_loopback__device__regmr"]["results"]}) == 4
    assert run.checks["gpu_loopback__device__dmabuf_v1"]["not_covered"] == "rxe0 has no dma-buf support"
    assert "GPUDirect: regmr works for device memory\n" in run.stdout


def test_with_dmabuf_alone_the_machine_passes(forked):
    without = {"HVA_SIM_MACHINE": "no-peer-memory"}
    run = forked(
        *LOOPBACK, "--backend", "sim-cuda", "--device", "0", *DMABUF, prepare=lambda: os.environ.update(without)
    )
    assert run.code == 0, run
    assert run.checks["gpu_loopback__device__regmr"]["not_covered"] == "no peer-memory module is loaded"
    assert run.report["gpudirect"] == {"device": {"regmr": "untried", "dmabuf_v1": "works", "data_direct": "untried"}}


def test_a_nic_writes_each_of_many_mappings(forked):
    flags = "--backend", "sim-hip", "--device", "0", "--hca", "rxe0", "--filter", "Vmm_GpuDirectRDMACapable_MultiMap"
    proof = forked("prove", "--verbose", *flags, "--max-bytes", "4KiB", *DMABUF)
    assert proof.code == 0, proof
    assert "flip_bit(post_send #16): what the NIC wrote to mapping 15" in proof.stdout
