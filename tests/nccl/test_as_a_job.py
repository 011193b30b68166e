"""hva calls the library as a job does, wherever real releases depend on that."""

import pytest

from support.nccl import libnccl

DOUBLE = {"HVA_NCCL_LIBRARY": "double"}
FLAGS = "--backend", "sim-cuda", "-n", 2, "--set", "diagnose=false", "--set", "rerun_failed=false"
PREAMBLE = """
    import ctypes, os, threading, time
    from hva import check
    from hva.kit.collective import fixture
    from hva.kit.collective.fixture import HostCommunicator

    collective = check(category="site/x", scope="gpu", uses=["collective"], disruptive=True, timeout_s=20)

    def before_abort(communicator, action):
        attempt = communicator.table.attempt
        communicator.table.attempt = lambda op, *args: (op == "comm_abort" and action(), attempt(op, *args))[1]
"""

HABITS = """
    streams = []

    @collective
    def a_call_has_a_deep_stack(communicator: HostCommunicator):
        libc, attributes, size = ctypes.CDLL(None), ctypes.create_string_buffer(128), ctypes.c_size_t()

        def measure():
            libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes)
            libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))

        threading.stack_size(1 << 20)  # Under `ulimit -s unlimited`, glibc gives a thread 2 MiB.
        communicator.run("measuring", measure)
        assert size.value >= 8 << 20
        assert threading.stack_size() == 1 << 20
        streams.append(communicator.stream)

    @collective
    def b_the_last_stream_is_still_there(communicator: HostCommunicator):
        assert streams[0].done()

    @collective
    def c_a_communicator_is_gone_before_the_next_is_made(communicator: HostCommunicator):
        ended = []
        before_abort(communicator, lambda: (time.sleep(1.5), ended.append(True)))
        fixture._kept[0] = fixture._Handle(communicator.handle, b"of another group", communicator.rank, 99)
        HostCommunicator(communicator.trial)
        assert ended
"""


def test_the_stack_the_stream_and_a_change_of_communicator(hva):
    run = hva.site(PREAMBLE + HABITS, *FLAGS, env=DOUBLE)
    assert (len(run.with_status("pass")), run.with_status("fail")) == (3, set()), run


CRASHING_ABORT = """
    @collective
    def wrong_result(communicator: HostCommunicator):
        before_abort(communicator, os.abort)
        [case, *_] = communicator.cases("all_reduce")
        communicator.verify(case, communicator.buffer(case.extent), lambda: None)
"""


def test_a_crash_in_the_abort_does_not_hide_why_it_was_aborted(hva):
    entry = hva.site(PREAMBLE + CRASHING_ABORT, *FLAGS, env=DOUBLE).checks["wrong_result"]
    assert "nothing was written" in entry["reason"]


PLUGINS_VIEW = """
    @collective
    def a_plugin_finds_the_librarys_symbols(communicator: HostCommunicator):
        assert ctypes.CDLL(None).ncclGetVersion
"""


def test_a_plugin_can_ask_the_library_for_its_version(hva):
    run = hva.site(PREAMBLE + PLUGINS_VIEW, *FLAGS, env={"HVA_NCCL_LIBRARY": libnccl()})
    assert run.code == 0, run


@pytest.mark.parametrize("setting", [{"NCCL_COMM_BLOCKING": "0"}, {"NCCL_COMM_ID": "[no address"}], ids=str)
def test_a_setting_of_the_jobs_own_start_does_not_break_hvas(hva, setting):
    flags = "--filter", "host_all_gather", "--max-bytes", "4KiB"
    run = hva(*FLAGS, *flags, env={"HVA_NCCL_LIBRARY": libnccl(), **setting})
    assert (run.code, run.with_status("pass")) == (0, {"host_all_gather"}), run
