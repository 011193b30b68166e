"""Starts supervisors over ssh. They talk through its pipes, so no port is opened."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from hva.launch.agents import start_program, worker_command
from hva.launch.links import Links
from hva.model.settings import Launcher

# Its arguments are the program and then each NAME=VALUE, escaped. The dot keeps a final newline from being stripped.
# The host's own PATH is searched before the forwarded one. The program waits in no variable: one may be forwarded.
_SCRIPT = (
    'for each do shift; each=$(printf %b. "$each"); set -- "$@" "${each%.}"; done; '
    'program=$(command -v -- "$1") || program=$1; shift; set -- "$@" "$program"; '
    'while [ $# -gt 1 ]; do export "$1"; shift; done; exec "$1" '
)


def start_over_ssh(links: Links, hosts: Sequence[str]) -> None:
    launcher = links.settings.launcher
    user = ["-l", launcher.ssh_user] if launcher.ssh_user else []
    command = remote_command(launcher, links.limit_s, os.environ)
    for host in hosts:
        # Logins that start together swamp a jump host, a directory server, or the file server that holds hva.
        links.wait(lambda: len(links.starting) < links.settings.config.ssh_connections)
        words = ["ssh", "-T", "-o", "BatchMode=yes", *user, "--", host, command]
        # The ssh for a jump host doesn't inherit BatchMode.
        agent = start_program(links.loop, words, {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}, replies=True)
        links.attach(host, agent.descriptors, agent)


def remote_command(launcher: Launcher, limit_s: float | None, environment: Mapping[str, str]) -> str:
    """Builds the line for the remote login shell. Paths and values are a fixed script's arguments, never part of it."""
    program, *arguments = worker_command(launcher, limit_s)
    pairs = [
        f"{name}={value}"
        for name, value in environment.items()
        if name.isascii() and name.isidentifier() and any(fnmatchcase(name, entry) for entry in launcher.forward_env)
    ]
    words = [_SCRIPT + shlex.join(arguments), "sh", *map(_escaped, [program, *pairs])]
    return " ".join(["exec /bin/sh -c", *map(_quoted, words)])


def _escaped(text: str) -> str:
    """Escapes newlines: no quoting keeps csh from running what follows one."""
    return text.replace("\\", "\\\\").replace("\n", "\\n")


def _quoted(text: str) -> str:
    """Quotes for more shells than shlex does: between single quotes csh still reads `!`, and fish a backslash."""
    return "'" + re.sub(r"['!\\]", r"'\\\g<0>'", text) + "'"
