"""A proof tells the ranks of a group apart, and the groups of a run, however many there are."""

import re

SOURCE = """
    from contextlib import suppress
    from hva import Gpu, HostWorld, Pattern, World, check, drop
    from hva.drivers.errors import DriverError

    def upload(gpu):
        target, stream = gpu.alloc(64), gpu.stream()
        stream.copy(target, gpu.pinned(64, Pattern(1)))
        stream.wait()
        return target

    @check(category="gpu/data", catches=[drop("memcpy_async")])
    def only_the_last_rank_compares(gpu: Gpu, world: World):
        target = upload(gpu)
        if world.rank == world.size - 1:
            target.expect(Pattern(1))
        world.barrier()

    @check(category="gpu/hosts", catches=[drop("memcpy_async")])
    def only_the_first_host_compares(gpu: Gpu, world: HostWorld):
        target = upload(gpu)
        if gpu.trial.slot.rank == 0:
            target.expect(Pattern(1))
        world.barrier()

    @check(category="gpu/calls")
    def the_last_rank_swallows(gpu: Gpu, world: World):
        with suppress(DriverError if world.rank == world.size - 1 else ()):
            gpu.context.call("device_wait")
        world.barrier()
"""


def prove(hva, *flags):
    return hva("prove", "--checks", hva.write("site.py", SOURCE), "--backend", "sim-hip", "--verbose", "-n", 3, *flags)


def test_one_rank_may_catch_a_fault_for_its_group_but_not_for_another_group(hva):
    run = prove(hva, "--filter", "only_the_*", "-ppn", 2, "-hosts", "127.0.0.1,127.0.0.2")
    assert "[ PROVEN  ] only_the_last_rank_compares" in run.stdout, run
    assert re.search(r"\[  FAIL   \] only_the_first_host_compares .*\n +survived .*did not fail", run.stdout), run


def test_the_sweep_names_the_ranks_whose_data_nobody_compares(hva):
    run = prove(hva, "--sweep", "--filter-category", "gpu/data")
    outcomes = re.findall(r"(\w+) +drop hipMemcpyAsync .*, on rank (\d)", run.stdout)
    assert outcomes == [("survived", "0"), ("survived", "1"), ("caught", "2")], run


def test_the_walk_names_the_rank_that_swallows_an_error(hva):
    run = prove(hva, "--walk", "--seed", 1, "--filter-category", "gpu/calls")
    outcomes = re.findall(r"(\w+) +fail hipDeviceSynchronize at site.py:\d+, on rank (\d)", run.stdout)
    assert outcomes == [("named", "0"), ("named", "1"), ("flawed", "2")], run
