import os

import pytest

from support.rdma import (
    ALL_VERBS,
    DMABUF,
    IN_HOST_MEMORY,
    NOT_ON_SOFT_ROCE,
    PAIR,
    SMALL,
    STOOD_IN,
    VENDOR_NICS,
    proofs,
    shell,
)


def test_two_ranks_pass_every_check_and_name_what_soft_roce_lacks(hva):
    run = hva(*PAIR, *ALL_VERBS)
    assert run.code == 0, run
    assert len(run.with_status("pass")) >= 50
    needs_a_gpu = {name for name, entry in run.checks.items() if entry["category"] == "verbs/hip_mixed"}
    assert set(run.checks) - run.with_status("pass") == NOT_ON_SOFT_ROCE | needs_a_gpu
    assert all(run.checks[name]["not_covered"] for name in NOT_ON_SOFT_ROCE | needs_a_gpu)
    assert run.report["gpudirect"] == {}
    assert run.checks["every_active_port_carries_a_loopback"]["reason"] == "rxe0, rxe1"
    assert run.checks["vat_rdma_write"]["reduced_from"] == {"0": "pass", "1": "pass"}
    assert run.report["findings"] == []
    assert " type RC " not in shell("rdma resource show qp")


def test_every_declared_fault_is_caught_and_none_by_a_deadline(forked):
    # Naming a back end keeps `prove` from starting OpenCL, which none of these checks uses.
    run = forked("prove", "--verbose", *PAIR, *IN_HOST_MEMORY, "--backend", "sim-hip")
    assert run.code == 0, run
    assert proofs(run, "UNPROVEN") == NOT_ON_SOFT_ROCE
    assert "s waiting for" not in run.stdout


@pytest.mark.parametrize("kind", STOOD_IN)
def test_checks_of_vendor_calls_pass_and_catch_their_faults_on_simulated_calls(forked, kind):
    dressed = (*DMABUF, *VENDOR_NICS, "--backend", "sim-cuda", *SMALL)
    run = forked("prove", *PAIR, *ALL_VERBS, *dressed, prepare=lambda: os.environ.update(STAND_IN=kind))
    assert run.code == 0, run
    with_a_gpu = {"gpu_loopback__device__data_direct"} if kind == "mlx5" else set()
    assert proofs(run, "PROVEN") >= STOOD_IN[kind] | with_a_gpu, run


def test_ports_with_different_mtus_connect_at_the_smaller(forked):
    shell("ip link set eth1 mtu 1500")
    try:
        run = forked(*PAIR, "--filter", "vat_rc_qp_lifecycle")
    finally:
        shell("ip link set eth1 mtu 4200")
    assert run.code == 0, run
    assert run.checks["vat_rc_qp_lifecycle"]["reason"] == "MTU 1024"


def test_traffic_class_is_on_the_wire(forked, wire):
    wire.lose("ip dscp != 26")
    run = forked(*PAIR, "--filter", "vat_rdma_write", "--set", "traffic_class=104")
    assert run.code == 0, run
