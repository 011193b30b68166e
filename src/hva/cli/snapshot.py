"""`hva snapshot`: saves the files that hva reads, so that `--sysroot` can replay this machine elsewhere."""

from hva.cli import streams
from hva.cli.flags import add_sysroot_flag
from hva.cli.parser import Parser
from hva.files.storage import is_stream, write_atomically
from hva.machine.files import Folder
from hva.machine.nccl_conf import files_to_save
from hva.machine.snapshot import Sysroot, open_sysroot, pack
from hva.runner.snapshot import live_answers, read_as_the_checks_do
from hva.views.text import one_line

_DESCRIPTION = """\
Saves the files that hva reads, for `--sysroot FILE` on another machine.

  hva snapshot node7.tar.gz
  hva --sysroot node7.tar.gz           later, anywhere: judge that machine from its files"""


def main(argv: list[str]) -> int:
    parser = Parser("hva snapshot", _DESCRIPTION, usage="hva snapshot FILE.tar.gz [flags]")
    parser.add_argument("file", metavar="FILE.tar.gz", help="the archive to write")
    add_sysroot_flag(parser.add_argument)
    arguments = parser.parse(argv)

    machine = open_sysroot(arguments.sysroot)
    answers, failures = live_answers() if arguments.sysroot is None else ({}, [])
    for failure in failures:
        streams.complain(f"warning: {failure}")
    root = machine.root.changed(answers).recording()
    facts = read_as_the_checks_do(Sysroot(root, machine.environ))
    host, topology = facts.name, facts.topology
    saved = root.seen | files_to_save(root, machine.environ)
    write_atomically(arguments.file, pack(saved, machine.environ), "snapshot")
    # The stream may be our own standard output.
    if not is_stream(arguments.file):
        files = sum(not isinstance(entry, Folder) for entry in saved.values())
        held = f"{len(topology.gpus)} GPU(s), {len(topology.nics)} RDMA device(s), {files} files"
        streams.emit(one_line(f"snapshot of {host}: {held} -> {arguments.file}"))
    return 0
