import os
import stat
from contextlib import ExitStack, closing

import pytest

from hva.agent.locks import DeviceLocks, holders_in
from hva.model.messages import Claim
from hva.model.occupancy import Grant


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "locks"


@pytest.fixture
def process():
    """`flock` tells open files apart, not processes, so each of these stands for a process."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(DeviceLocks()))


def claim(folder, keys, run, *inherited):
    return Claim(str(folder), {key: f"device {key}" for key in keys}, f"work of {run}", run, inherited)


def test_a_second_run_is_told_who_holds_the_device_and_gets_it_afterwards(folder, process):
    first, second = process(), process()
    assert first.take(claim(folder, "a", "one")) == Grant()
    held_by = second.take(claim(folder, "a", "two")).held_by
    assert held_by.startswith("device a is held by ")
    assert f"(pid {os.getpid()}, " in held_by
    assert held_by.endswith(": work of one")
    first.close()
    assert second.take(claim(folder, "a", "two")) == Grant()


def test_a_lock_does_not_depend_on_the_garbage_collector(folder, process):
    DeviceLocks().take(claim(folder, "a", "one"))
    assert process().take(claim(folder, "a", "two")).held_by


def test_runs_on_other_devices_do_not_wait(folder, process):
    assert [process().take(claim(folder, key, key)) for key in "ab"] == [Grant(), Grant()]


def test_locks_are_taken_in_one_order_whatever_order_is_asked(folder, process):
    process().take(claim(folder, "b", "one"))
    assert process().take(claim(folder, "cba", "two")).held_by.startswith("device b")
    held = {holder.run: (list(holder.devices), holder.awaited) for holder in holders_in(str(folder))}
    assert held == {"one": (["b"], None), "two": (["a"], "device b")}


def test_processes_of_one_run_share_its_locks_and_so_do_its_heirs(folder, process):
    process().take(claim(folder, "a", "one"))
    assert process().take(claim(folder, "a", "one")) == Grant()
    assert process().take(claim(folder, "ab", "heir", "one")) == Grant()
    assert process().take(claim(folder, "b", "two")).held_by.endswith("work of heir")


def test_nothing_is_inherited_from_a_run_that_has_ended(folder, process):
    process().take(claim(folder, "a", "other"))
    assert process().take(claim(folder, "a", "heir", "gone")).held_by


def test_every_user_can_use_what_a_private_umask_made(folder, process):
    umask = os.umask(0o077)
    try:
        process().take(claim(folder, "a", "one"))
    finally:
        assert os.umask(umask) == 0o077
    assert stat.S_IMODE(folder.stat().st_mode) == 0o1777
    assert [stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()] == [0o444, 0o444]


@pytest.mark.parametrize("plant", [os.symlink, lambda target, name: os.mkfifo(name), lambda target, name: name.mkdir()])
def test_a_lock_that_is_no_regular_file_is_trouble_and_the_others_are_still_taken(folder, process, plant):
    folder.mkdir()
    plant(folder.parent / "victim", folder / "a.lock")
    grant = process().take(claim(folder, "ab", "one"))
    assert (grant.held_by, grant.trouble.partition(": ")[0]) == (None, f"{folder}/a.lock")
    assert not (folder.parent / "victim").exists()
    assert process().take(claim(folder, "b", "two")).held_by


def test_a_file_that_was_there_is_never_written(folder, process):
    folder.mkdir()
    (folder / "a.lock").write_text("precious")
    assert process().take(claim(folder, "a", "one")) == Grant()
    assert (folder / "a.lock").read_text() == "precious"


@pytest.mark.parametrize("slash", ["", "/"])
def test_a_folder_that_is_a_link_is_not_followed(folder, process, slash):
    (folder.parent / "elsewhere").mkdir()
    folder.symlink_to("elsewhere")
    assert process().take(claim(f"{folder}{slash}", "a", "one")).trouble
    assert list((folder.parent / "elsewhere").iterdir()) == []


def test_records_that_nobody_holds_are_ignored_and_swept(folder, process):
    first = process()
    first.take(claim(folder, "a", "dead"))
    record = next(folder.glob("*.holder")).read_bytes()
    first.close()
    (folder / "stale.holder").write_bytes(record)
    os.mkfifo(folder / "pipe.holder")
    assert holders_in(str(folder)) == []
    assert process().take(claim(folder, "a", "two")) == Grant()
    assert not (folder / "stale.holder").exists()
