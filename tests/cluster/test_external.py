"""Workers that hva did not start."""

import os
import subprocess

import pytest

from support.cli import COMMAND
from support.clock import LIMIT_S, PATIENT_LINKS, run_out, with_leaping_clock
from support.hosts import external, free_port, hanging_checks
from support.processes import beacon, is_gone


@pytest.fixture
def port():
    with free_port() as port:
        yield port


def test_workers_that_another_launcher_starts_together_join_under_their_node_names(hva, port, allocation):
    launcher, worker = external(hva.folder, port)
    command = ["srun", "-N2", "-n2", "-wn[1-2]", *COMMAND, *map(str, worker)]
    with subprocess.Popen(command, env=os.environ | allocation) as workers:
        run = hva("-n", 2, "-hosts", "n[1-2]", *launcher, "--filter", "syn2_barrier")
    assert (run.code, workers.returncode) == (0, 0)


def test_a_worker_of_the_wrong_name_is_turned_away_and_both_ends_say_so(hva, port):
    launcher, worker = external(hva.folder, port)
    flags = "-hosts", "left", *launcher, "--filter", "syn_pass", "--set", f"connect_timeout_s={LIMIT_S}"
    process = with_leaping_clock(hva).start(*flags)
    refused = hva(*worker, "--name", "lfet")
    run_out(process)
    run = hva.finish(process)
    assert (run.code, run.stderr.startswith("hva: left: no `hva --worker` of that name joined")) == (4, True)
    assert "turned away: lfet" in run.stderr
    assert (refused.code, "turned this host away" in refused.stderr) == (4, True)


def test_a_worker_that_finds_no_launcher_is_exit_4(hva, port):
    run = hva(*external(hva.folder, port)[1], "--deadline-sec", 1)
    assert (run.code, run.stderr.startswith(f"hva: no launcher answers at 127.0.0.1 port {port}")) == (4, True)


def test_a_worker_ends_itself_and_its_children_at_its_deadline(hva, port):
    launcher, worker = external(hva.folder, port)
    with beacon(hva.folder) as next_line:
        process = hva.start("-hosts", "left", *launcher, *PATIENT_LINKS, *hanging_checks(hva))
        supervisor = with_leaping_clock(hva).start(*worker, "--name", "left", "--deadline-sec", LIMIT_S)
        pids = next_line().split()[1:]
    run_out(supervisor)
    run = hva.finish(supervisor)
    assert all(map(is_gone, pids))
    assert (run.code, run.stderr, hva.finish(process).code) == (4, "hva: its --deadline-sec has passed\n", 4)
