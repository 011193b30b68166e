"""Runs the `hva` command on a terminal."""

import fcntl
import os
import pty
import struct
import termios

import pytest


def on_a_terminal(hva, *args, size=(24, 80), **env):
    controller, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
    process = hva.start(*args, stdout=terminal, env={"TERM": "xterm", "NO_COLOR": "1", **env})
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError, match="Input/output"):  # noqa: PT012
        while True:
            shown += os.read(controller, 4096)
    os.close(controller)
    run = hva.finish(process)
    run.stdout = shown.decode()
    return run


def rows(run, tag):
    return [line for line in run.lines if line[1:10].strip() == tag]


def assert_a_short_first_run(hva, size, **env):
    run = on_a_terminal(hva, "--allow-cpu", "--max-bytes", "4KiB", size=size, **env)
    assert (run.code, rows(run, "NA")) == (0, []), run
    assert sum(-(-len(line) // size[1]) for line in run.lines) <= 2 * size[0], run
    gaps = [line for line in run.lines if line.startswith("not covered: ")]
    assert [line.rpartition("; ")[2] for line in gaps] == [
        "run hva on a node that has a GPU",
        "run hva on a node that has a GPU or an RDMA NIC",
        "give --expect gpus=N,nics=N",
        "run hva on a node that has an RDMA NIC",
        "run hva -n 2 -hosts A,B",
    ]
    assert run.lines[-3].startswith("exercised: ")
