"""The GPU checks on simulated machines other than the usual one: healthy ones pass, and known faults are named."""

import pytest

from support.cli import Hva
from support.gpu import GPU_CHECKS

FABRIC = {"Vmm_Fabric_Export_Import", "Vmm_Fabric_Import_D2D_Copy"}
PEERS = "Ipc_Export_PeerImports_OneProcess"
MULTICAST = "multicast_stores_to_and_sums_over_every_gpu"
NUMA = "each_gpus_numa_node_gives_virtual_memory"
DESCRIPTORS = ("--filter", "Vmm_PosixFd_*")

# The back end, its variants, more of the environment, and the filter.
MACHINES = {
    "masked hip": ("hip", "fabric-unserved", {"ROCR_VISIBLE_DEVICES": "3,1"}, GPU_CHECKS),
    "masked cuda": ("cuda", "fabric-unserved", {"CUDA_VISIBLE_DEVICES": "3,1"}, GPU_CHECKS),
    "partitioned hip": ("hip", "partitioned", {}, GPU_CHECKS),
    "partitioned cuda": ("cuda", "partitioned", {}, GPU_CHECKS),
    "exclusive cuda": ("cuda", "exclusive-process", {"CUDA_VISIBLE_DEVICES": "0,1"}, GPU_CHECKS),
    "old hip": ("hip", "version=6.4", {}, ("--filter", "Vmm_*")),
    "backported hip": ("hip", "version=7.0,descriptor-by-value", {}, DESCRIPTORS),
    "buggy hip": (
        "hip",
        "vmm-leak,vmm-growth-bug,no-legacy-ipc",
        {"HSA_ENABLE_IPC_MODE_LEGACY": "1"},
        ("--filter", "[VgI][mrp][moc][_w][RLi]*"),
    ),
    "buggy cuda": ("cuda", "fabric-manager-restarted,numa-node-empty", {}, ("--filter-category", "gpu/*mem*")),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    started = {}
    for name, (api, variants, environment, chosen) in MACHINES.items():
        hva = Hva(tmp_path_factory.mktemp("machine"))
        flags = "--backend", f"sim-{api}", "--max-bytes", "16KiB", "--set", "rerun_failed=false", *chosen
        started[name] = hva, hva.start(*flags, env={"HVA_SIM_MACHINE": variants, **environment})
    return {name: hva.finish(process) for name, (hva, process) in started.items()}


def causes(run):
    return {finding["cause"]: finding for finding in run.report["findings"]}


@pytest.mark.parametrize("name", [name for name in MACHINES if "buggy" not in name])
def test_discovery_passes_on_a_healthy_machine(runs, name):
    assert runs[name].code == 0, runs[name]
    assert ("Vmm_Granularity" if "exclusive" in name else "Vmm_PosixFd_Export_Import") in runs[name].with_status("pass")


def test_gpus_that_admit_one_process_are_still_reset_and_paired(runs):
    run = runs["exclusive cuda"]
    together = {"Device_P2P_AllPairs_Copy", "gpus_of_a_model_give_the_same_bits", MULTICAST}
    assert run.with_status("pass") >= {"Device_Reset_Mgmt", *together}
    for name in (PEERS, "a_peer_uses_virtual_memory_that_is_granted_to_it"):
        assert "compute mode" in run.checks[name]["not_covered"]


def test_ranks_that_share_a_gpu_which_admits_one_process_are_told_so(hva):
    flags = "--backend", "sim-cuda", "-n", 2, "--device", 0, "--filter", "Memset_Sync"
    run = hva(*flags, env={"HVA_SIM_MACHINE": "exclusive-process"})
    assert run.code == 1, run
    assert "GPU 0's compute mode allows only one process, and another has it" in run.checks["Memset_Sync"]["reason"]


@pytest.mark.parametrize("name", ["masked hip", "masked cuda"])
def test_fabric_handles_that_are_advertised_and_not_served_are_not_covered(runs, name):
    assert runs[name].with_status("na") >= FABRIC
    assert "advertised, but" in runs[name].checks["Vmm_Fabric_Export_Import"]["reason"]


def test_the_checks_of_all_gpus_take_those_that_a_mask_leaves(runs):
    assert "2 processes on GPUs 0, 1" in runs["masked hip"].checks[PEERS]["reason"]
    assert runs["masked cuda"].checks[MULTICAST]["reason"] == "2 GPUs"


def test_a_mig_instance_has_no_peers_and_no_multicast(runs):
    assert runs["partitioned cuda"].with_status("na") >= {PEERS, MULTICAST, *FABRIC}


def test_what_an_old_hip_lacks_is_no_pass(runs):
    assert runs["old hip"].with_status("skip") == {*FABRIC, "Vmm_Uncached_Type", "Vmm_GPUDirectRdmaVmm_Attribute"}


@pytest.mark.parametrize(
    ("check", "ticket"),
    [
        ("Vmm_Reclaim_Cycles_InProcess", "ROCM-20991"),
        ("Vmm_Reclaim_Cycles_CrossProcess", "ROCM-20991"),
        ("growing_reservations_are_usable_at_once", "rocm-systems#6977"),
    ],
)
def test_a_known_bug_fails_its_check_and_is_cited(runs, check, ticket):
    assert runs["buggy hip"].checks[check]["status"] == "fail"
    assert ticket in str(runs["buggy hip"].checks[check])


def test_a_forced_ipc_mode_is_found_by_trying_the_other(runs):
    assert runs["buggy hip"].checks["Ipc_Legacy_GetOpen_RoundTrip"]["status"] == "fail"
    found = causes(runs["buggy hip"])["hip-ipc-mode"]
    assert (found["part"], found["severity"]) == (runs["buggy hip"].report["nodes"][0]["host"], "error")
    assert found["remedy"] == "set HSA_ENABLE_IPC_MODE_LEGACY=0"


def test_a_mapping_that_cannot_grow_is_laid_to_the_release_and_not_to_the_gpu(runs):
    found = causes(runs["buggy hip"])["hip-vmm-bug"]
    assert found["part"].endswith("/runtime")
    assert (found["evidence"], found["checks"]) == ("hypothesis", ["growing_reservations_are_usable_at_once"])


def test_the_checks_that_meet_one_known_bug_share_a_finding_that_names_it(runs):
    found = causes(runs["buggy hip"])["known-bug"]
    assert found["part"].endswith("/runtime (ROCM-20991)")
    assert found["checks"] == ["Vmm_Reclaim_Cycles_InProcess", "Vmm_Reclaim_Cycles_CrossProcess"]


def test_what_cuda_advertises_and_then_refuses_fails_with_its_likely_cause(runs):
    assert runs["buggy cuda"].with_status("fail") == {MULTICAST, NUMA}
    found = causes(runs["buggy cuda"])
    assert found.keys() >= {"fabric-manager-restarted", "numa-node-empty"}
    assert found["fabric-manager-restarted"]["part"].endswith("/NVSwitch")
    assert (found["fabric-manager-restarted"]["severity"], found["numa-node-empty"]["severity"]) == ("error", "error")
