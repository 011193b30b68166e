"""`hva prove` is red for every way in which a proof can be hollow. Its driver here is libc's memcpy and strlen."""

import re

import pytest

from hva.model.result import Result
from hva.model.spec import FaultSpec
from hva.prove.declared import _judge_by_failure
from support.cli import Hva

SOURCE = """
    import ctypes
    from ctypes import c_size_t, c_void_p
    from hva import check
    from hva.drivers.library import Library
    from hva.drivers.table import Convention, Entry, Table
    from hva.drivers.call_hooks import spared
    from hva.kit.faults import drop, fail, flip_bit, stall
    from hva.kit.needs import lacks_hardware, need

    class Pointer(Convention):
        ctype = c_void_p
        def code(self, result, args): return 0 if result else 12
        def feign(self, code, args): return None if code else args[0]

    entries = [Entry("copy", "memcpy", [c_void_p, c_void_p, c_size_t], Pointer())]
    libc = Table(entries, Library(["libc.so.6"], "UNSET").address_of, error_name=str, injected_error=12)

    @need("a unicorn")
    def unicorn():
        return lacks_hardware("there is no unicorn")

    def copy():
        target = ctypes.create_string_buffer(4)
        libc.call("copy", target, b"data", 4)
        return target.raw

    def compare():
        assert copy() == b"data"

    def compare_a_spared_copy():
        with spared():
            compare()

    def declare(name, body, catches, **options):
        check(name, category="site/x", catches=catches, **options)(body)

    declare("sound", compare, [drop("copy"), fail("copy"), stall("copy"), drop("copy", 2).where(unicorn)], timeout_s=1)
    declare("blind", lambda: copy() and None, [drop("copy")])
    declare("trips_instead_of_comparing", lambda: {b"data": None}[copy()], [drop("copy")])
    declare("second_call_never_made", compare, [drop("copy", nth=2)])
    declare("effect_the_driver_lacks", compare, [flip_bit("copy")])
    declare("spared", compare_a_spared_copy, [drop("copy")])
    declare("declares_none", compare, [])
    declare("only_faults_for_elsewhere", compare, [drop("copy").where(unicorn)])
    declare("always_fails", lambda: compare() or 1 / 0, [drop("copy")])
    declare("for_other_hardware", compare, [drop("copy")], needs=[unicorn])
"""


def prove(hva, *args):
    return hva("prove", "--checks", hva.write("site.py", SOURCE), "--filter-category", "site/*", *args)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return prove(Hva(tmp_path_factory.mktemp("prove")))


@pytest.mark.parametrize(
    "shown",
    [
        r"\[ PROVEN  \] sound  \(caught drop\(copy\), fail\(copy\), stall\(copy\)\)\n +untried .*no unicorn",
        r"\[  FAIL   \] blind .*\n +survived +drop\(copy\): the check did not fail",
        r"\[  FAIL   \] trips_instead_of_comparing .*\n +survived .*not by a comparison: site.py:\d+: KeyError",
        r"\[  FAIL   \] second_call_never_made .*\n +never fired",
        r"\[  FAIL   \] effect_the_driver_lacks .*\n +never fired",
        r"\[  FAIL   \] spared .*\n +never fired",
        r"\[  FAIL   \] declares_none  \(it declares no fault",
        r"\[  FAIL   \] only_faults_for_elsewhere .*none of its faults applies",
        r"\[  FAIL   \] always_fails  \(it doesn't pass without a fault",
        r"\[UNPROVEN \] for_other_hardware  \(there is no unicorn\)",
    ],
)
def test_each_check_gets_its_due(run, shown):
    assert re.search(shown, run.stdout), run
    assert run.code == 1


def test_proving_nothing_is_no_pass(hva):
    run = prove(hva, "--filter", "for_other_hardware")
    assert run.code == 1
    assert "no check could be proven" in run.lines[-1]


def test_a_hang_before_the_stalled_call_is_told_as_such():
    hang = Result("fail", "timeout after 5 s in ncclCommInitRank", synth="timeout", call="ncclCommInitRank")
    judged = _judge_by_failure(FaultSpec("stall(all_reduce)", "timeout"), [[hang]])
    assert (judged.outcome, judged.detail) == ("never fired", f"the check ended first: {hang.reason}")
