"""Open MPI's mpirun starts the workers, over ssh, on hosts that are network namespaces."""

import sys

from support.cli import COMMAND, ROOT, Hva
from support.hosts import secret_file
from support.toolchain import fetched

FAILS_ON_RANK_1 = """
    from hva import Peer, check

    @check(category="site/mpi")
    def only_rank_0_is_well(peer: Peer):
        "It fails on one host."
        assert peer.rank == 0, "this rank is unwell"
"""


def under_mpirun(folder, *args):
    """Runs the launcher on the head and a worker on each node, all as one job of mpirun's."""
    secret = ["--secret-file", str(secret_file(folder))]
    launcher = [*COMMAND, *args, "-hosts", "node1,node2", "--remote-launcher", "external", "--port", "7471", *secret]
    worker = [*COMMAND, "--worker", "--join", "head:7471", *secret]
    variables = "HVA_LOCK_DIR", "FI_PROVIDER", "FI_TCP_IFACE", "FI_OFI_RXM_MSG_RX_SIZE"
    exported = [word for name in variables for word in ("-x", name)]
    mpirun = [fetched("openmpi", "bin/mpirun").resolve(), "--allow-run-as-root", "--bind-to", "none"]
    # The hosts share /tmp, where Open MPI's daemons name their folders by process ids, which are the same on each host.
    mpirun += ["--prtemca", "prte_tmpdir_base", "/dev/shm"]
    mpirun += [*exported, "--host", "head", "-n", 1, *launcher, ":"]
    mpirun += [*exported, "--host", "node1,node2", "-n", 2, *worker]
    return Hva(folder, (sys.executable, ROOT / "scripts/netns_fleet.py"))("--hosts=2", *mpirun)


def test_a_run_of_two_ranks_passes(tmp_path):
    run = under_mpirun(tmp_path, "-n", "2", "--filter", "syn2_barrier")
    assert (run.code, run.with_status("pass")) == (0, {"syn2_barrier"}), run


def test_a_fleet_moves_data_between_the_hosts(tmp_path):
    run = under_mpirun(tmp_path, "fleet", "--filter", "ofi_pair_*")
    assert (run.code, run.report["verdict"]) == (0, "PASS"), run
    assert any(name.startswith("ofi_pair") for name in run.with_status("pass")), run


def test_a_rank_that_fails_makes_mpirun_exit_1(tmp_path):
    site = Hva(tmp_path).write("checks.py", FAILS_ON_RANK_1)
    run = under_mpirun(tmp_path, "-n", "2", "--checks", site, "--filter-category", "site/*")
    assert (run.code, "this rank is unwell" in run.checks["only_rank_0_is_well"]["reason"]) == (1, True), run
