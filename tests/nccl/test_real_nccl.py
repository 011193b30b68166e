"""PyPI's NCCL over the simulator."""

import subprocess

from support.nccl import libnccl, version_of
from support.toolchain import program

SIMULATED = ("--backend", "sim-cuda")
COPIES = {"host_all_gather", "host_all_to_all"}

# It leaves out the need that keeps a reduction off the simulator.
REDUCTION = """
    from hva import check
    from hva.kit.collective.fixture import HostCommunicator

    @check(category="site/x", scope="gpu", uses=["collective"])
    def reduction(communicator: HostCommunicator):
        case = communicator.cases("all_reduce")[0]
        communicator.verify(case, communicator.buffer(case.extent))
"""


def test_four_ranks_verify_the_copies_and_the_rest_is_not_covered(hva, nccl_library):
    run = hva(*SIMULATED, "--filter-category", "collective/host", env={"HVA_NCCL_LIBRARY": nccl_library})
    assert (run.code, run.report["simulated"], run.report["findings"]) == (0, True, []), run
    assert f"NCCL {version_of(nccl_library)} ({nccl_library})" in run.stdout
    assert run.with_status("pass") >= COPIES, run
    assert "host_all_reduce" in run.with_status("na")
    for name, call in ("host_all_gather", "ncclAllGather"), ("host_all_to_all", "ncclAlltoAll"):
        assert [result["device"] for result in run.checks[name]["results"]] == [f"GPU {n}" for n in range(4)]
        assert call in run.checks[name]["calls"]


def test_a_proof_catches_each_fault_and_names_its_rank(hva):
    flags = ("--filter", "host_all_gather", "--max-bytes", "4KiB")
    run = hva("prove", *SIMULATED, *flags, env={"HVA_NCCL_LIBRARY": libnccl()})
    assert run.code == 0, run
    assert "faults caught=4 survived=0 never_fired=0" in run.stdout


def test_a_kernel_is_refused_and_never_faked(hva, nccl_library):
    flags = ("-n", 2, "--set", "rerun_failed=false", "--set", "diagnose=false")
    run = hva.site(REDUCTION, *SIMULATED, *flags, env={"HVA_NCCL_LIBRARY": nccl_library})
    assert (run.code, run.with_status("fail")) == (1, {"reduction"}), run
    assert "ncclUnhandledCudaError" in run.checks["reduction"]["reason"]
    assert any("kernels can't run on the simulator" in each["output"] for each in run.checks["reduction"]["results"])


def test_hosts_that_only_sockets_join_are_not_covered(hva):
    hosts = ("-n", 2, "-ppn", 1, "-hosts", "127.0.0.[1-2]")
    run = hva(*SIMULATED, *hosts, "--filter", "cluster_all_gather", env={"HVA_NCCL_LIBRARY": libnccl()})
    assert run.with_status("na") == {"cluster_all_gather"}, run
    assert "only over RDMA" in run.checks["cluster_all_gather"]["reason"]


def test_a_build_that_would_reach_for_a_real_gpu_is_never_called(hva):
    source = """
        __attribute__((section(".nv_fatbin"))) const char kernels[] = "code";
        void ncclCommInitRank(void) { __builtin_trap(); }
        void ncclGetVersion(void) { __builtin_trap(); }
    """
    command = [program("gcc"), "-shared", "-fPIC", "-o", "libnccl.so.2", hva.write("stripped.c", source)]
    subprocess.run(command, cwd=hva.folder, check=True)
    run = hva(*SIMULATED, "--filter", "host_all_gather", env={"HVA_NCCL_LIBRARY": hva.folder / "libnccl.so.2"})
    assert run.code == 1, run
    assert "can't run over the simulator" in run.checks["host_all_gather"]["reason"]
