"""What is said to scontrol, here a stand-in. tests/cluster has the real one."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hva.hooks.slurm_node import Node, NodeState, counts_a_gpu, reason_for, why_not_resume
from hva.hooks.status import HealthStatus
from hva.model.errors import LaunchError
from support.cli import PATIENCE_S
from support.hosts import stand_in_program

ALPHABET = 'a []=,"\n\r\0\x1b\x85é\u2028'
OURS = "hva: GPU 3b:00.0 gpu-hung: so it is [copies]"
MENDED = HealthStatus("healthy", "", passed=("copies",), gpus=("GPU 3B:00.0",))


def drained(reason, *flags):
    return NodeState(frozenset(("DRAIN", *flags)), reason, gpus_allocated=False)


def node_with(tmp_path, monkeypatch, script, name="node7"):
    monkeypatch.setenv("SLURMD_NODENAME", name)
    stand_in_program(tmp_path, "scontrol", script)
    return Node(str(tmp_path / "bin/scontrol"))


@settings(max_examples=40)
@given(st.text(ALPHABET), st.lists(st.text("ab_ ]é", min_size=1), min_size=1, max_size=30))
def test_any_message_and_ids_give_a_short_plain_reason_that_is_known_again(message, checks):
    reason = reason_for(HealthStatus("faulty", f"GPU 0: {message}", failed=tuple(checks)), [])
    assert (reason.startswith("hva: GPU 0:"), reason.isascii(), reason.isprintable()) == (True, True, True)
    assert len(reason) <= 200
    remembered = drained(reason).drained_by
    assert set(remembered) == set(checks) or "*" in remembered


@pytest.mark.parametrize("reason", ["", "fan", f"NHC: {OURS}", f"{OURS} RMA 7", f"{OURS}\nRMA 7", "hva: by hand"])
def test_a_reason_that_a_person_wrote_or_added_to_is_not_ours(reason):
    assert drained(reason).drained_by == []


def test_a_node_resumes_only_once_its_checks_pass_with_its_gpu_there():
    assert why_not_resume(drained(f"{OURS} : reboot issued : reboot complete"), MENDED) is None
    assert drained(f"{OURS} : reboot issued : reboot complete").drained_by == ["copies"]
    assert why_not_resume(drained(OURS, "DOWN"), MENDED) == "it is DOWN"
    assert why_not_resume(drained(OURS.replace("]", ",links]")), MENDED) == "links has not passed on every device"
    assert why_not_resume(drained("hva: mlx5_0: down [copies,3b:00.0]"), MENDED) is None
    assert why_not_resume(drained("hva: mlx5_0: down [copies,5d:00.0]"), MENDED).startswith("the device at 5d:00.0")
    assert why_not_resume(drained(OURS.replace("3b", "5d")), MENDED).startswith("GPU 5d:00.0 is not among")


@pytest.mark.parametrize("added", ["Not responding", "reboot issued : reboot timed out", "ResumeTimeout reached"])
def test_what_slurm_adds_while_a_node_is_off_for_repair_leaves_the_drain_ours(added):
    assert drained(f"{OURS} : {added}").drained_by == ["copies"]
    assert drained(f"{OURS} : {added} : RMA 7").drained_by == []
    assert why_not_resume(drained(f"{OURS} : {added}", "DOWN"), MENDED) == "it is DOWN"


def test_a_second_fault_adds_its_check_and_the_same_one_changes_nothing(tmp_path, monkeypatch):
    shown = f"NodeName=node7\n   State=IDLE+DRAIN Weight=1\n   Reason={OURS} [root@2025-01-01T00:00:00]\n   Comment=x\n"
    script = f"if [ $1 = update ]; then printf '%s\\n' \"$@\" >{tmp_path}/said; else echo '{shown}'; fi"
    node, deadline = node_with(tmp_path, monkeypatch, script), time.monotonic() + PATIENCE_S
    assert node.drain(HealthStatus("faulty", "again", failed=("copies",)), deadline) == "node7 stays drained"
    assert not (tmp_path / "said").exists()
    node.drain(HealthStatus("faulty", "mlx5_0: down", failed=("links",)), deadline)
    said = (tmp_path / "said").read_text().splitlines()
    assert said == ["update", "NodeName=node7", "State=DRAIN", "Reason=hva: mlx5_0: down [copies,3b:00.0,links]"]


@pytest.mark.parametrize("name", ["ALL", "n[1-4]", "a,b", "-a", "n1 State=DOWN", "n1\n"])
def test_no_name_reaches_scontrol_that_could_mean_other_nodes(tmp_path, monkeypatch, name):
    with pytest.raises(LaunchError, match="is not the name of one node"):
        node_with(tmp_path, monkeypatch, "exit 0", name).state(time.monotonic() + PATIENCE_S)


def test_an_scontrol_that_hangs_is_given_up(tmp_path, monkeypatch):
    with pytest.raises(LaunchError, match="did not answer"):
        node_with(tmp_path, monkeypatch, "exec sleep 600").state(time.monotonic() + 0.1)


@pytest.mark.parametrize(
    ("used", "expected"),
    [
        ("gpu:0", False),
        ("gpu:(null):0(IDX:N/A),nvme:2", False),
        ("gpu:2(IDX:0,2)", True),
        ("gpu:h100:0(IDX:N/A),shard:h100:1(1/8,0/8)", True),
    ],
)
def test_allocated_gpus_are_seen(used, expected):
    assert counts_a_gpu(used) == expected
