"""Checks of many ranks: values reach every rank, and one that dies or hangs releases the others and is named."""

import pytest

from support.cli import Hva

SOURCE = """
    import os, signal
    from typing import NamedTuple
    from hva import HostWorld, World, check
    from hva.kit.child import Child
    from hva.kit.trial import Trial

    class Address(NamedTuple):
        name: str
        port: int

    @check(category="site/x")
    def talks(world: World, trial: Trial):
        assert (world.rank, world.size) == (trial.slot.rank, trial.settings.ranks)
        assert world.allgather(10 * world.rank) == [10 * rank for rank in range(world.size)]
        assert world.allgather(world.rank or None) == [None, *range(1, world.size)]
        assert world.allgather(Address("a", world.rank))[-1].port == world.size - 1
        assert world.broadcast(world.rank + 7) == 7
        assert world.broadcast(None if world.rank else (b"id", 1)) == (b"id", 1)
        assert world.broadcast(None if world.rank else Address("a", 1), Address).port == 1

    @check(category="site/x")
    def waits(world: World):
        for lap in range(20):
            open(f"{os.environ['HVA_TEST_FOLDER']}/{lap}.{world.rank}", "w").close()
            world.barrier()
            assert sum(name.startswith(f"{lap}.") for name in os.listdir(os.environ["HVA_TEST_FOLDER"])) == world.size

    @check(category="site/x")
    def on_a_host(world: HostWorld, trial: Trial):
        assert world.allgather(trial.facts.name) == [trial.facts.name] * world.size
        trial.note(f"{world.rank} of {world.size}")

    def variable():
        assert os.environ["HVA_TEST_SETTING"] == "on"

    @check(category="site/x", env={"HVA_TEST_SETTING": "on"})
    def has_its_variable(world: World, child: Child):
        variable()
        child.start(variable).finish()

    @check(category="site/x")
    def keeps_no_variable():
        assert "HVA_TEST_SETTING" not in os.environ

    def declare(name, culprit, misbehave, **options):
        @check(name, category="site/bad", **options)
        def one_misbehaves(world: World):
            world.barrier()
            if world.rank == culprit:
                return misbehave(world)
            world.barrier()

    declare("killed", 3, lambda _: os.kill(os.getpid(), signal.SIGKILL), timeout_s=3600)
    declare("first_killed", 0, lambda _: os.kill(os.getpid(), signal.SIGKILL), timeout_s=3600)
    declare("leaves", 4, lambda _: None, timeout_s=3600)
    declare("strays", 2, lambda world: world.allgather(1) and None, timeout_s=3600)
    declare("hangs", 2, lambda _: signal.pause(), timeout_s=1)
    declare("too_large", 1, lambda world: world.allgather(bytes(64 << 20)), timeout_s=3600)

    @check(category="site/bad", timeout_s=1)
    def frozen_while_it_waits(world: World, trial: Trial):
        if world.rank == 3:
            trial.link._worker.receive = lambda: os.kill(os.getpid(), signal.SIGSTOP)
        world.barrier()
        world.barrier()

    @check(category="site/bad")
    def afterwards(world: World):
        assert world.allgather(world.rank) == list(range(world.size))
"""
GOOD = {"talks", "waits", "on_a_host", "has_its_variable", "keeps_no_variable"}


def run_in(folder, category, *flags):
    hva, marks = Hva(folder), folder / "marks"
    marks.mkdir()
    flags = "--checks", hva.write("site.py", SOURCE), "--filter-category", category, *flags
    return hva(*flags, "--set", "rerun_failed=false", env={"HVA_TEST_FOLDER": marks})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("world"), "site/*", "-n", 5, "-ppn", 3, "-hosts", "127.0.0.1,127.0.0.2")


def test_five_ranks_on_two_hosts_share_values(run):
    assert run.with_status("pass") == GOOD | {"afterwards"}, run


def test_a_host_world_has_the_ranks_of_one_host(run):
    notes = [result["reason"] for result in run.checks["on_a_host"]["results"]]
    assert notes == ["0 of 3", "1 of 3", "2 of 3", "0 of 2", "1 of 2"]


def test_one_rank_is_a_world_too(tmp_path):
    assert run_in(tmp_path, "site/x").with_status("pass") == GOOD


@pytest.mark.parametrize(
    ("name", "culprit", "reason"),
    [
        ("killed", 3, "the worker died of SIGKILL"),
        ("first_killed", 0, "the worker died of SIGKILL"),
        ("hangs", 2, "timeout after 1 s"),
        ("frozen_while_it_waits", 3, "timeout after 1 s: its process is frozen"),
        ("too_large", 1, "site.py:58: a message between ranks is over the limit of 63 MiB"),
    ],
)
def test_the_others_are_released_and_name_the_rank(run, name, culprit, reason):
    entry = run.checks[name]
    assert entry["reason"] == f"rank {culprit}: {reason}"
    others = {(each["failed_by"], each["reason"]) for each in entry["results"] if each.get("rank", 0) != culprit}
    assert others == {("partner", f"rank {culprit} failed: {reason}")}
    assert f"[  FAIL   ] {name}  (rank {culprit}: {reason})" in run.lines


def test_a_rank_that_leaves_early_or_calls_another_method_is_named(run):
    assert run.checks["leaves"]["reason"] == "rank 4 left the check early"
    assert run.checks["strays"]["reason"].endswith(
        "rank 2 of the group called allgather() where rank 0 called barrier()"
    )


@pytest.mark.parametrize(
    ("declaration", "parameters", "message"),
    [
        ("", "world: World, peer: Peer", "asks for World and Peer; a check runs in one group"),
        ("scope='host'", "world: HostWorld", "its HostWorld would have one rank"),
        ("env={'NCCL_DEBUG': 1}", "", "env maps names of variables to text"),
        ("env={'A=B': 'x'}", "", "env maps names of variables to text"),
        ("env={'LD_PRELOAD': 'x'}", "", "env can't set LD_PRELOAD"),
    ],
)
def test_a_wrong_declaration_is_refused(hva, declaration, parameters, message):
    run = hva.site(f"from hva import *\n@check(category='site/x', {declaration})\ndef f({parameters}): ...")
    assert (run.code, message in run.stderr) == (2, True), run


PROVABLE = """
    from hva import *

    @check(category="site/x", catches=[flip_bit("memcpy_async")])
    def everyone_uploads(gpu: Gpu, world: World):
        seed = world.broadcast(world.rank + 1)
        target, stream = gpu.alloc(KiB, POISON), gpu.stream()
        stream.copy(target, gpu.pinned(KiB, Pattern(seed)))
        stream.wait()
        world.barrier()
        target.expect(Pattern(seed))
"""


@pytest.mark.parametrize("way", [(), ("--sweep",)])
def test_a_check_of_many_ranks_can_be_proven(hva, way):
    flags = "--backend", "sim-cuda", "-n", 3, "--filter-category", "site/*"
    run = hva("prove", "--checks", hva.write("site.py", PROVABLE), *flags, *way)
    assert (run.code, "[ PROVEN  ] everyone_uploads" in run.stdout) == (0, True), run


def test_the_console_names_no_rank_that_was_only_released(run):
    assert "[  FAIL   ] leaves  (rank 4 left the check early)" in run.lines


IN_A_FLEET = """
    import os
    from hva import World, check

    @check(category="site/x")
    def all_agree(world: World):
        assert len(set(world.allgather(world.rank == 1))) == 1, "they differ"

    @check(category="site/x")
    def one_dies(world: World):
        if world.rank == 2:
            os.abort()
        world.barrier()
"""


def test_a_fleet_excludes_the_host_of_a_rank_that_died_and_none_for_what_all_ranks_saw(hva):
    run = hva(
        "fleet", "--checks", hva.write("site.py", IN_A_FLEET), "--filter-category", "site/*", "-hosts", "127.0.0.[1-4]"
    )
    assert (run.with_status("fail"), run.report["fleet"]["exclude"]) == ({"all_agree", "one_dies"}, "127.0.0.3"), run
