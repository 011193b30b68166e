"""The file of `--groups`: hva's own lines, Slurm's topology.conf, or the output of `scontrol show topology`."""

import re
from collections.abc import Iterator, Sequence

from hva.files.hosts import MOST_HOSTS, parse_hosts
from hva.files.storage import decode_text, read_input
from hva.model.errors import UsageError
from hva.model.hosts import fold_hosts

# A file may describe a whole site, of which a run takes a part.
_MOST_NAMED = 4 * MOST_HOSTS
# Slurm allows spaces around the sign, and quotes around the value.
_FIELD = re.compile(r"""\b(\w+)\s*=\s*(?:"([^"]*)"|(\S*))""")


def read_groups(path: str, hosts: Sequence[str]) -> dict[str, str]:
    """Returns the leaf switch or the block of each host. The file may name more hosts. Raises UsageError."""
    groups: dict[str, str] = {}
    named = 0
    for number, line in _lines(decode_text(read_input(path, "groups file"), path)):
        where = f"{path}:{number}"
        group, lists = _parse(line, where)
        for host in (host for text in lists for host in parse_hosts(text, where)):
            if (named := named + 1) > _MOST_NAMED:
                raise UsageError(f"{where}: the file names more than {_MOST_NAMED} hosts")
            if groups.setdefault(host.lower(), group) != group:
                raise UsageError(f"{where}: {host} is behind {groups[host.lower()]} already; give it one switch")
    if missing := [host for host in hosts if host.lower() not in groups]:
        raise UsageError(f"{path}: it names no switch for {fold_hosts(missing)}")
    return {host: groups[host.lower()] for host in hosts}


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields each line that isn't empty, with its number and without its comment. A backslash continues a line."""
    pieces: list[str] = []
    for number, line in enumerate([*text.splitlines(), ""], 1):
        content = line.partition("#")[0].rstrip()
        pieces.append(content.removesuffix("\\"))
        if not content.endswith("\\"):
            if whole := "".join(pieces).strip():
                yield number + 1 - len(pieces), whole
            pieces = []


def _parse(line: str, where: str) -> tuple[str, Sequence[str]]:
    """Returns a line's group and its lists of hosts. Slurm's upper switches and aggregated blocks have no lists."""
    if line.startswith(("---", "- ", "%YAML")):
        raise UsageError(f"{where}: hva doesn't read YAML; give it the output of `scontrol show topology` in a file")
    fields = {key.lower(): quoted or plain for key, quoted, plain in _FIELD.findall(line)}
    if name := fields.get("switchname") or fields.get("blockname"):
        # scontrol lists an upper switch with all the hosts below it.
        is_leaf = fields.get("level", "0") == "0"
        return name, [fields["nodes"]] if is_leaf and fields.get("nodes", "") not in ("", "(null)") else []
    if "aggregatedblock" in fields or list(fields) == ["blocksizes"]:
        return "", []
    name, *lists = line.split()
    if "=" in line or not lists:
        forms = "`leaf1 node[01-16]`, or as Slurm does, with SwitchName= or BlockName="
        raise UsageError(f"{where}: write a switch and its hosts, as {forms}")
    return name, lists
