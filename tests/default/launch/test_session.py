"""Several hosts, which are all addresses of this machine."""

import json
import subprocess
import sys
import threading

import pytest

from hva.agent.loop import Loop
from hva.launch.session import Session
from hva.model.errors import LaunchError
from hva.model.settings import Settings
from support.cli import PATIENCE_S
from support.hosts import stand_in_program

OUTLIVING = '''
import json
from hva.runner.catalogue import describe_checks
from hva.launch.interrupts import interruptible
from hva.launch.session import Session
from hva.runner.jobs import run_groups
from hva.runner.place import find_layout
from hva.model.settings import Settings, SiteFile

SITE = b"""
import os, signal
from hva import check
from hva.kit.peer import Peer
from hva.kit.trial import Trial

@check(category="site/x")
def talk(peer: Peer, trial: Trial):
    peer.barrier()
    if trial.slot.rank == 1:
        os.kill(int(open(f"/proc/{os.getppid()}/stat").read().rpartition(")")[2].split()[1]), signal.SIGKILL)
        signal.pause()
    peer.barrier()
"""
hosts = ("far", "127.0.0.1", "127.0.0.2", "127.0.0.3", "127.0.0.4")
settings = Settings(ranks=5, hosts=hosts, site_files=(SiteFile("site.py", SITE),))
with interruptible() as loop:
    [talk] = [spec for spec in describe_checks(loop, settings) if spec.id == "talk"]
    with Session(loop, settings, outlive_hosts=True) as session:
        slots = find_layout(session).slots
        rounds = [run_groups(session, talk, [tuple(slots[:2]), tuple(slots[2:])]).values() for _ in range(2)]
print(json.dumps([session.lost, *([(each.rank, each.outcome, each.reason) for each in one] for one in rounds)]))
'''


@pytest.fixture(scope="module")
def outlived(tmp_path_factory):
    ssh = stand_in_program(tmp_path_factory.mktemp("hosts"), "ssh", "echo no route >&2")
    script = [sys.executable, "-c", OUTLIVING]
    return json.loads(subprocess.run(script, env=ssh, stdout=subprocess.PIPE, timeout=PATIENCE_S, check=True).stdout)


def test_a_session_that_outlives_hosts_records_why_each_was_lost(outlived):
    assert outlived[0] == {"far": "hva did not start there: no route", "127.0.0.1": "its supervisor ended"}


@pytest.mark.parametrize("round_", [1, 2], ids=["as it is lost", "afterwards"])
def test_a_lost_host_fails_its_own_jobs_releases_their_partners_and_leaves_the_rest_alone(outlived, round_):
    reason = "127.0.0.1 was lost: its supervisor ended"
    assert outlived[round_] == [
        [1, "fail", reason],
        [2, "fail", f"rank 1 failed: {reason}"],
        [3, "pass", ""],
        [4, "pass", ""],
    ]


def test_the_report_names_each_ranks_host_as_given_and_a_host_that_got_no_rank(hva):
    flags = "-n", 3, "-ppn", 2, "-hosts", "127.0.0.2,localhost,unused[1-2]", "--filter", "syn_pass", "--strict"
    run, line = hva(*flags), "not covered: unused[1-2]: -n 3 leaves no rank there; give -n 8"
    assert [node["host"] for node in run.report["nodes"]] == ["127.0.0.2", "127.0.0.2", "localhost"]
    assert run.report["launch"] == {"np": 3, "ppn": 2, "hosts": ["127.0.0.2", "localhost", "unused1", "unused2"]}
    assert (run.code, run.report["left_out"][0]["names"], line in run.lines) == (0, ["unused1", "unused2"], True), run
    assert hva(*flags, "--quiet").stderr.splitlines()[0] == f"hva: {line}"


def test_a_device_that_a_host_lacks_is_exit_2_naming_the_host(hva):
    run = hva("-n", 2, "-hosts", "127.0.0.[2-3]", "--hca", "absent_0", "--filter", "syn_pass")
    assert run.code == 2
    assert "127.0.0.2 has no such RDMA device" in run.stderr


def test_a_session_cannot_outlive_all_its_hosts_and_leaves_nothing_running(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", stand_in_program(tmp_path, "ssh", "echo no route >&2")["PATH"])
    threads = set(threading.enumerate())
    session = Session(Loop(), Settings(ranks=2, hosts=("far1", "far2")), outlive_hosts=True)
    with pytest.raises(LaunchError, match="no route; also lost: far"), session:
        pass
    assert set(threading.enumerate()) == threads
