"""However a run ends, no process is left, and the report's name holds a whole and true report or nothing."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest

from hva.drivers.call_hooks import RECORD_SIZE
from support.cli import Hva
from support.processes import beacon, ends_within, is_gone

HANGING = """
    import os, signal
    from hva import check

    @check(category="site/x")
    def finished(): ...

    @check(category="site/x")
    def hanging():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if child := os.fork():
            supervisor = open(f"/proc/{os.getppid()}/stat").read().rpartition(")")[2].split()[1]
            print(supervisor, os.getppid(), os.getpid(), child, file=open("beacon", "w"), flush=True)
        else:
            os.setsid()
        signal.pause()

    @check(category="site/x")
    def never_reached(): ...
"""
PASSING = ("--filter", "syn_pass")


@pytest.fixture
def earlier_pass(hva):
    report = hva.folder / "report.json"
    report.write_text('{"verdict": "PASS"}')
    return report


@pytest.fixture
def hanging(hva, earlier_pass):
    """A run whose second check hangs, and the pids of its supervisor, template, worker and the check's daemon."""
    with beacon(hva.folder) as next_line:
        process = hva.start("--checks", hva.write("site.py", HANGING), "--filter-category", "site/*")
        return process, next_line().split()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_every_child_and_writes_a_failed_report(hva, hanging, number):
    process, pids = hanging
    process.send_signal(number)
    run = hva.finish(process)
    assert all(map(is_gone, pids))
    assert (run.code, run.report["verdict"], run.stderr) == (1, "FAIL", "")
    assert run.lines[-1] == f"ACCEPTANCE: FAIL — interrupted by {number.name}"
    assert run.with_status("pass") == {"finished"}
    assert {(entry["synth"], entry["flagged"]) for entry in run.report["tests"][1:]} == {("missing", True)}
    assert all(entry["note"].endswith(f"interrupted by {number.name}") for entry in run.report["tests"][1:])


def test_a_launcher_that_is_killed_outright_leaves_no_process_and_no_earlier_pass(hva, hanging):
    process, pids = hanging
    process.kill()
    assert hva.finish(process).report["verdict"] == "FAIL"
    assert all(ends_within(pid, 60) for pid in pids)


def test_an_earlier_page_or_junit_file_is_gone_before_the_first_check(hva):
    earlier = [hva.folder / hva.write(name, "PASS") for name in ("page.html", "junit.xml")]
    source = "import os\nfrom hva import check\ncheck('looks', category='site/x')(lambda: print(os.listdir()))"
    run = hva.site(source, "--html", earlier[0], "--junit", earlier[1])
    while_it_ran = run.checks["looks"]["results"][0]["output"]
    assert [(file.name in while_it_ran, file.exists()) for file in earlier] == [(False, True)] * 2
    assert "site.py" in while_it_ran


def test_a_supervisor_that_dies_is_exit_4_and_keeps_what_finished(hva, hanging):
    process, pids = hanging
    os.kill(int(pids[0]), signal.SIGKILL)
    run = hva.finish(process)
    assert (run.code, run.report["verdict"], run.with_status("pass")) == (4, "FAIL", {"finished"})
    assert run.stderr == "hva: localhost: its supervisor ended\n"
    assert all(ends_within(pid, 60) for pid in pids)


def test_an_interrupt_while_a_site_file_loads_writes_a_failed_report(hva, earlier_pass):
    source = "import os, signal\nprint(os.getpid(), file=open('beacon', 'w'), flush=True)\nsignal.pause()"
    with beacon(hva.folder) as next_line:
        process = hva.start("--checks", hva.write("site.py", source))
        loader = next_line()
    process.terminate()
    run = hva.finish(process)
    assert (run.code, run.report["verdict"], is_gone(loader)) == (1, "FAIL", True)


@pytest.mark.parametrize("path", ["no/such/folder.json", ".", "/proc/version/x"])
def test_a_report_that_cannot_be_written_is_exit_3_before_any_check(hva, path):
    run = hva(*PASSING, "--report", path)
    assert (run.code, run.stdout) == (3, "")
    assert run.stderr.startswith(f"hva: {path}: cannot write the report: ")


def room_for(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_disk_that_is_full_from_the_start_loses_the_earlier_pass(hva, earlier_pass):
    assert hva(*PASSING, preexec_fn=room_for(100)).code == 3
    assert list(hva.folder.iterdir()) == []


def test_a_disk_that_fills_during_the_run_leaves_a_whole_failed_report(hva, earlier_pass):
    source = "from hva import check\nfor n in 'abc': check(n, category='site/x')(lambda: print('x' * 8000))"
    # Unlike a full disk, the limit also holds for the memory that a worker shares.
    run = hva.site(source, preexec_fn=room_for(RECORD_SIZE))
    assert (run.code, run.report["verdict"]) == (3, "FAIL")
    assert run.lines[-1].startswith("ACCEPTANCE: FAIL — report.json: cannot write the report")
    assert {file.name for file in hva.folder.iterdir()} == {"report.json", "site.py"}


def test_a_reader_that_has_left_costs_neither_the_report_nor_the_exit_code(hva):
    reader, writer = os.pipe()
    os.close(reader)
    run = hva(*PASSING, stdout=writer)
    os.close(writer)
    assert (run.code, run.report["summary"]["passed"], run.stderr) == (0, 1, "")


def test_a_closed_stdout_costs_neither(hva):
    run = hva(*PASSING, preexec_fn=lambda: os.close(1))
    assert (run.code, run.report["summary"]["passed"], run.stderr) == (0, 1, "")


def test_json_that_cannot_be_printed_is_exit_3_and_the_report_is_saved(hva):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        run = hva(*PASSING, "--json", stdout=full)
    assert (run.code, run.report["summary"]["passed"]) == (3, 1)


def test_a_report_goes_through_a_symlink_and_into_a_pipe(hva):
    (hva.folder / "report.json").symlink_to("kept.json")
    assert hva(*PASSING).code == 0
    assert json.loads((hva.folder / "kept.json").read_text())["verdict"] == "PASS"
    assert json.loads(hva(*PASSING, "--report", "/dev/stderr").stderr)["verdict"] == "PASS"


def test_a_usage_error_leaves_the_earlier_report_alone(hva, earlier_pass):
    run = hva("--policy", "absent.csv")
    assert (run.code, run.report) == (2, {"verdict": "PASS"})


def test_the_template_ends_its_own_workers_so_none_is_orphaned_if_the_supervisor_is_killed_while_it_cleans_up(hva):
    source = """
        import os
        from hva import check
        from hva.agent import processes

        end_descendants = processes.end_descendants
        processes.end_descendants = lambda: (os.mkdir(f"cleaned up by {os.getpid()}"), end_descendants())

        @check(category="site/x")
        def name_the_template():
            print(os.getppid(), end="")
    """
    [result] = hva.site(source).checks["name_the_template"]["results"]
    assert (hva.folder / f"cleaned up by {result['output']}").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_while_python_still_imports_leaves_no_earlier_pass(hva, earlier_pass, number):
    script = f"""
        import signal, sys, hva.cli
        moment = ("import", "hva.runner.run")
        sys.addaudithook(lambda event, args: (event, *args[:1]) == moment and signal.raise_signal({number:d}))
        sys.exit(hva.cli.main())
    """
    command = [sys.executable, hva.write("interrupted.py", script), *PASSING]
    started = subprocess.Popen(command, cwd=hva.folder, stdout=subprocess.PIPE, text=True)
    run = hva.finish(started)
    assert (run.code, run.report["verdict"]) == (1, "FAIL")
    assert run.lines[-1] == f"ACCEPTANCE: FAIL — interrupted by {number.name}"


OUTPUTS = ("--junit", "junit.xml", "--html", "page.html", "--prometheus", "hva.prom")
STUCK = "import signal\nprint(file=open('beacon', 'w'), flush=True)\nsignal.pause()"


@pytest.fixture(scope="module")
def passed(tmp_path_factory):
    """The folder of a run that passed and wrote every output."""
    hva = Hva(tmp_path_factory.mktemp("passed"))
    assert hva(*PASSING, *OUTPUTS).code == 0
    return hva.folder


def outputs(hva):
    names = ("report.json", *OUTPUTS[1::2])
    return {
        file.name: (file.read_text(), file.stat().st_mtime_ns) for file in hva.folder.iterdir() if file.name in names
    }


@pytest.mark.parametrize("command", [[], ["fleet"]])
@pytest.mark.parametrize("how", ["killed as it runs", "killed as it is read", "timeout", "crash"])
def test_a_checks_file_that_never_loads_leaves_no_earlier_pass(hva, passed, command, how):
    shutil.copytree(passed, hva.folder, dirs_exist_ok=True)
    flags = *command, *OUTPUTS, "--checks", "site.py"
    with beacon(hva.folder) as next_line:
        if how == "killed as it is read":
            os.mkfifo(hva.folder / "site.py")
            process = hva.start(*flags)
            with (hva.folder / "site.py").open("w"):
                process.kill()
        else:
            hva.write("site.py", "import os\nos.abort()" if how == "crash" else STUCK)
            process = hva.start(*flags, *["--set=probe_timeout_s=2"] * (how == "timeout"))
            if how == "killed as it runs":
                next_line()
                process.kill()
        run = hva.finish(process)
    left = outputs(hva)
    assert (run.code != 0, run.report["verdict"], set(left)) == (True, "FAIL", {"report.json", "hva.prom"})
    assert "\nhva_gate_passed 1" not in left["hva.prom"][0]


def test_a_hook_that_runs_out_of_time_while_a_checks_file_loads_leaves_no_earlier_pass(hva, earlier_pass):
    with beacon(hva.folder) as next_line:
        process = hva.start(
            "hook", "npd", "--timeout=10m", "--report=report.json", "--checks", hva.write("site.py", STUCK)
        )
        next_line()
        process.terminate()
        run = hva.finish(process)
    assert (run.stdout.startswith("not checked"), run.report["verdict"]) == (True, "FAIL")


@pytest.mark.parametrize("flags", ["--filter absent", "--policy absent.csv", "--set absent=1", "--checks site.py"])
def test_a_refused_command_leaves_every_earlier_output_as_it_was(hva, passed, flags):
    shutil.copytree(passed, hva.folder, dirs_exist_ok=True)
    hva.write("site.py", "def broken(:")
    earlier = outputs(hva)
    assert (hva(*OUTPUTS, *flags.split()).code, outputs(hva), len(earlier)) == (2, earlier, 4)


def test_a_local_supervisor_that_freezes_is_given_up_with_all_its_processes(hva):
    with beacon(hva.folder) as next_line:
        flags = "--filter-category", "site/*", "--set", "link_timeout_s=3"
        process = hva.start("--checks", hva.write("site.py", HANGING), *flags)
        pids = next_line().split()
    os.kill(int(pids[0]), signal.SIGSTOP)
    run = hva.finish(process)
    assert (run.code, run.with_status("pass"), "its supervisor is frozen" in run.stderr) == (4, {"finished"}, True), run
    assert all(ends_within(pid, 60) for pid in pids)


def test_a_refused_command_leaves_the_log_alone_that_dev_stdout_stands_for(hva):
    log = hva.folder / hva.write("log", "earlier\n")
    with log.open("a") as stream:
        hva("--filter", "absent", "--junit", "/dev/stdout", stdout=stream, stderr=stream)
    assert log.read_text().startswith("earlier\nhva: --filter 'absent' matches no check")
