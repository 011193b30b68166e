"""Which process runs which check."""

import subprocess
import sys

import pytest

SOURCE = """
    import os, signal
    from hva import check

    damaged = False

    def declare(name, body=lambda: None, **options):
        @check(name, category="site/x", **options)
        def log_then_run():
            print(name, os.getpid(), file=open("pids", "a"), flush=True)
            body()

    def damage():
        global damaged
        damaged = True

    def suffer():
        assert not damaged

    declare("upsetting", disruptive=True)
    declare("first")
    declare("loner", fresh_process=True)
    declare("damaging", damage)
    declare("victim", suffer)
    declare("last")
"""


def processes(run):
    """The checks that each process ran, in order."""
    by_pid = {}
    for line in (run.folder / "pids").read_text().splitlines():
        name, pid = line.split()
        by_pid.setdefault(pid, []).append(name)
    return list(by_pid.values())


def test_checks_share_a_worker_until_one_fails_and_that_one_is_run_again_but_stays_failed(hva):
    run = hva.site(SOURCE)
    assert processes(run) == [["first", "damaging", "victim"], ["loner"], ["victim", "last", "upsetting"]]
    (result,) = run.checks["victim"]["results"]
    assert (run.checks["victim"]["status"], result["rerun"]["outcome"], run.code) == ("fail", "pass", 1)
    assert "passed alone in a fresh process" in run.stdout


def test_isolate_all_gives_each_check_its_own_process(hva):
    run = hva.site(SOURCE, "--isolate", "all")
    assert [len(names) for names in processes(run)] == [1] * 6
    assert run.code == 0


def test_isolate_none_starts_only_the_processes_that_checks_declare(hva):
    run = hva.site(SOURCE, "--isolate", "none")
    assert processes(run) == [["first", "damaging", "victim", "last", "upsetting"], ["loner"]]


@pytest.mark.parametrize("isolate", ["auto", "all", "none"])
def test_a_deadline_holds_in_every_mode_and_a_disruptive_check_is_not_run_again_after_it(hva, isolate):
    source = SOURCE + '    declare("hanging", signal.pause, disruptive=True)\n'
    run = hva.site(source, "--filter", "hanging", "--isolate", isolate, "--set", "timeouts.hang*=0.3")
    (result,) = run.checks["hanging"]["results"]
    assert (result["synth"], result["reason"], "rerun" in result) == ("timeout", "timeout after 0.3 s", False)


def test_descendants_are_ended_from_the_bottom_up_so_none_is_orphaned_if_the_killer_is_killed_meanwhile():
    script = """if True:
        import os, signal
        from hva.agent import processes

        processes.adopt_orphans()
        ready, tell = os.pipe()
        if not (child := os.fork()):
            if not os.fork():
                os.setsid()
                os.write(tell, b"x")
            signal.pause()
        os.read(ready, 1)
        kill = processes.signal_group
        processes.signal_group = lambda pid, number: (print("child" if pid == child else "daemon"), kill(pid, number))
        processes.end_descendants()
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split()[0] == "daemon"
