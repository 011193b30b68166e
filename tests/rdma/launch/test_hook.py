"""A hook on a real kernel's RDMA devices."""

from support.rdma import shell

HOOK = ("hook", "npd", "--timeout=10m", "--nics=rxe0,rxe1")
LOOPBACK = "every_active_port_carries_a_loopback"


def test_a_hook_moves_data_on_each_port_unless_it_is_passive(forked):
    run = forked(*HOOK, "--report=report.json")
    assert (run.code, run.checks[LOOPBACK]["status"], run.checks[LOOPBACK]["reason"]) == (0, "pass", "rxe0, rxe1"), run
    run = forked(*HOOK, "--report=report.json", "--passive", "--filter", LOOPBACK)
    assert (run.code, run.stdout) == (4, "not checked: no check ran: --passive is given\n")


def test_a_port_that_is_down_comes_first_in_the_line(forked):
    shell("ip link set cable0 down; while rdma link show rxe0/1 | grep -q ACTIVE; do sleep 0.1; done")
    try:
        run = forked(*HOOK)
    finally:
        shell("ip link set cable0 up; until rdma link show rxe0/1 | grep -q ACTIVE; do sleep 0.1; done")
    assert (run.code, run.stdout.startswith("rxe0 port-down: "), len(run.stdout) <= 81) == (1, True, True), run


def test_nics_without_libibverbs_are_the_nodes_fault(hva):
    run = hva(*HOOK, "--set", "probe_timeout_s=300", env={"HVA_VERBS_LIBRARY": "/absent.so"})
    assert (run.code, run.stdout.startswith("verbs-library-missing: ")) == (1, True), run
