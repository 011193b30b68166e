"""Each way of not having a usable NIC, made for real. Most are mounts that only the one command sees."""

import ctypes

import pytest

from support.rdma import ONCE, named, shell

CHECK = "vat_device_enum"
CLONE_NEWNS, CAPABILITY_VERSION_3 = 0x20000, 0x20080522
LIBRARIES = "/usr/lib/x86_64-linux-gnu"
NOT_OUR_NODES = (
    "cp -a /dev/infiniband nodes; chown nobody nodes/*; chmod 600 nodes/*; mount --bind nodes /dev/infiniband"
)
# By the cause that the finding must have.
BROKEN = {
    "verbs-library-missing": (
        f"mount --bind /dev/null {LIBRARIES}/libibverbs.so.1",
        "rxe0 is there, but libibverbs is not",
    ),
    "provider-missing": (f"mount -t tmpfs none {LIBRARIES}/libibverbs", "libibverbs has no provider for rxe0"),
    "device-node-missing": ("mount -t tmpfs none /dev/infiniband", "rxe0 has no device node /dev/infiniband/uverbs0"),
    "gid-none": ("mount -t tmpfs none /sys/class/infiniband/rxe0/ports/1/gids", "no usable GID on rxe0"),
    "device-permission": (NOT_OUR_NODES, "no permission to open /dev/infiniband/uverbs0"),
}


@pytest.fixture
def hva_after(forked):
    """Runs hva in a mount namespace that a script has prepared, without root's privileges."""

    def prepare(script):
        libc = ctypes.CDLL(None)
        assert libc.unshare(CLONE_NEWNS) == 0
        shell(f"mount --make-rprivate /; {script}")
        assert libc.capset((ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()) == 0

    return lambda script, check=CHECK, *more: forked("--filter", check, *ONCE, *more, prepare=lambda: prepare(script))


@pytest.mark.parametrize("cause", BROKEN)
def test_a_nic_that_should_work_and_cannot_fails_with_its_own_message_and_finding(hva_after, cause):
    script, message = BROKEN[cause]
    run = hva_after(script)
    assert (run.code, run.with_status("fail")) == (1, {CHECK}), run
    assert message in run.checks[CHECK]["reason"]
    assert named(run) == [("rdma-vm" if cause == "verbs-library-missing" else "rdma-vm/rxe0", cause)], run


def test_a_registration_that_the_limit_on_locked_memory_refuses_names_that_limit(hva_after):
    run = hva_after("prlimit --pid $PPID --memlock=65536", "vat_reg_mr_latency")
    assert (run.code, named(run)) == (1, [("rdma-vm", "memlock-low")]), run
    assert "ENOMEM" in run.report["findings"][0]["summary"]


def test_a_machine_without_a_device_is_not_covered(hva_after):
    entry = hva_after("mount -t tmpfs none /sys/class/infiniband").checks[CHECK]
    assert (entry["status"], entry["gate_fail"], entry["reason"]) == ("na", False, "no RDMA device")


def test_a_device_that_a_container_withholds_is_not_blamed(hva_after):
    entry = hva_after("mkdir dev; cp -a /dev/null /dev/urandom /dev/shm dev; mount --bind dev /dev").checks[CHECK]
    assert (entry["status"], entry["gate_fail"], entry["reason"]) == ("na", False, "rxe0 is withheld by a container")


def test_a_port_that_is_down_fails(forked):
    shell("ip link add spare type dummy; rdma link add rxe2 type rxe netdev spare")
    try:
        run = forked("--hca", "rxe2", "--filter", CHECK, *ONCE)
    finally:
        shell("rdma link delete rxe2; ip link delete spare")
    assert (run.code, run.with_status("fail")) == (1, {CHECK}), run
    assert "no ACTIVE port: rxe2 is DOWN" in run.checks[CHECK]["reason"]
    assert named(run) == [("rdma-vm/rxe2", "port-down")], run


def test_one_rank_finds_a_bad_port_that_is_not_its_own(hva_after):
    no_gids = "mount -t tmpfs none /sys/class/infiniband/rxe1/ports/1/gids"
    run = hva_after(no_gids, "every_active_port_*", "--nics", "rxe0,rxe1")
    assert run.code == 1, run
    assert "rxe1: no usable GID" in run.checks["every_active_port_carries_a_loopback"]["reason"]
    assert named(run) == [("rdma-vm/rxe1", "gid-none")], run


@pytest.mark.parametrize(("waived", "code"), [("rxe1", 0), ("rxe0", 1)])
def test_a_bad_port_that_is_waived_costs_no_check_of_all_ports(hva_after, tmp_path, waived, code):
    config = tmp_path / "site.toml"
    config.write_text(f'[[waivers]]\ncause="gid-none"\npart="rdma-vm/{waived}"\nreason="RMA"\nuntil=2999-01-01')
    no_gids = "mount -t tmpfs none /sys/class/infiniband/rxe1/ports/1/gids"
    run = hva_after(no_gids, "every_[ar][ca]*", "--nics", "rxe0,rxe1", "--config", str(config))
    for check in ("every_active_port_carries_a_loopback", "every_rail_carries_a_load"):
        assert (run.code, run.checks[check]["status"], run.checks[check]["waived"]) == (code, "fail", not code), run
