"""What hva asks of ssh. A script stands in for it here; the cluster lane has the real one."""

import json
import os
import resource
import socket
import subprocess
import sys

import pytest

from hva.launch.here import is_this_machine
from hva.launch.ssh import remote_command
from hva.model.settings import Launcher
from hva.version import VERSION
from support.hosts import stand_in_program

AWKWARD = "it's $(touch ran) `touch ran`; \"!x\" \\' \\\\ *\n=é\udcff \\n \\c\n"
SHOW = f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps([sys.argv, dict(os.environ)]))"


def started_by(folder, launcher, environment, limit_s=None, program="hva"):
    """The arguments and the environment that the program gets on a host whose PATH has only `folder`."""
    (folder / program).write_text(SHOW)
    (folder / program).chmod(0o755)
    command = ["/bin/sh", "-c", remote_command(launcher, limit_s, environment)]
    return json.loads(subprocess.run(command, cwd=folder, env={"PATH": folder}, capture_output=True, check=True).stdout)


def test_paths_and_values_stay_text(tmp_path):
    launcher = Launcher(remote_binary=str(tmp_path / f"{AWKWARD}.py"))
    arguments, environment = started_by(tmp_path, launcher, {"NCCL_X": AWKWARD, "NCCL_;x": ""}, 50, f"{AWKWARD}.py")
    assert arguments == [launcher.remote_binary, "--worker", "--deadline-sec", "60"]
    assert environment["NCCL_X"] == AWKWARD
    assert not (tmp_path / "ran").exists()


def test_a_bare_name_is_found_on_the_hosts_own_path_and_only_listed_variables_follow(tmp_path):
    listed = "PATH LD_LIBRARY_PATH ROCM_PATH HSA_A ACCEPT_B NCCL_C HVA_D FI_PROVIDER OFI_NCCL_E"
    listed += " HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES"
    ours = dict.fromkeys([*listed.split(), "TOKEN", "PATHS", "hsa_a"], "/ours")
    arguments, environment = started_by(tmp_path, Launcher(remote_binary="hva"), ours)
    assert arguments == [str(tmp_path / "hva"), "--worker"]
    assert {name for name, value in environment.items() if value == "/ours"} == set(listed.split())


def test_no_variable_that_is_forwarded_changes_the_program(tmp_path):
    ours = {"program": "false", "pair": "a", "each": "b"}
    _, environment = started_by(tmp_path, Launcher(remote_binary="hva", forward_env=tuple(ours)), ours)
    assert ours.items() <= environment.items()


def test_a_variable_is_sent_once_however_many_entries_match():
    assert remote_command(Launcher(forward_env=("AB", "A*", "AB*")), None, {"AB": "1"}).count("AB=1") == 1


def test_a_name_or_address_of_this_machine_needs_no_ssh():
    assert all(map(is_this_machine, ["localhost", socket.gethostname().upper(), "127.0.0.9", "::1"]))
    assert not any(map(is_this_machine, [f"{socket.gethostname().partition('.')[0]}0", "localhost2"]))


def test_a_supervisor_of_another_version_is_exit_4_naming_both(hva):
    hello = r"\377hva\0\0\0\030\202\244type\245Hello\247version\2439.9"
    ssh = stand_in_program(hva.folder, "ssh", f"printf '%s\\n' \"$@\" >asked; printf '{hello}'; exec cat")
    run = hva("-hosts", "far", "--ssh-user", "me", "--filter", "syn_pass", env=ssh)
    assert (run.code, run.stderr) == (4, f"hva: far: it runs hva 9.9, and the launcher hva {VERSION}\n")
    asked = (hva.folder / "asked").read_text().splitlines()
    assert asked[:7] == ["-T", "-o", "BatchMode=yes", "-l", "me", "--", "far"]
    assert "--worker --deadline-sec " in asked[7]


def test_only_so_many_logins_are_under_way_and_one_that_hangs_is_given_up(hva):
    ssh = stand_in_program(hva.folder, "ssh", "echo $$ >>logins; exec sleep 600")
    limits = "--set", "ssh_connections=3", "--set", "connect_timeout_s=0.5"
    run = hva("-n", 9, "-hosts", "far[1-9]", "--filter", "syn_pass", *limits, env=ssh)
    logins = (hva.folder / "logins").read_text().split()
    assert (run.code, len(logins)) == (4, 3)
    assert run.stderr.startswith("hva: far1: hva did not answer within 0.5 s")
    assert not any(os.access(f"/proc/{pid}", os.F_OK) for pid in logins)


@pytest.mark.parametrize(
    ("hard_limit", "message"),
    [(1024, "hva did not start there: no route"), (64, "40 hosts need 208 open files, and `ulimit -Hn` allows 64")],
)
def test_many_hosts_raise_the_limit_on_open_files_or_say_that_they_cannot(hva, hard_limit, message):
    last_fails = 'case "$*" in *far40*) echo no route >&2;; *) exec sleep 600;; esac'
    run = hva(
        *("-n", 40, "-hosts", "far[1-40]", "--filter", "syn_pass", "--set", "ssh_connections=40"),
        env=stand_in_program(hva.folder, "ssh", last_fails),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard_limit)),
    )
    assert run.code == 4
    assert message in run.stderr


def test_the_command_is_one_line_because_csh_would_run_the_second_line_of_a_value():
    assert "\n" not in remote_command(Launcher(remote_binary=AWKWARD), None, {"NCCL_X": AWKWARD})
