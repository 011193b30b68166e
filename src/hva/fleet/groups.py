"""Reads the file of `--groups`."""

from collections.abc import Sequence

from hva.files.hosts import MOST_HOSTS, parse_hosts
from hva.files.storage import decode_text, read_input
from hva.model.errors import UsageError
from hva.model.hosts import fold_hosts

# A file may describe a whole site, of which a run takes a part.
_MOST_NAMED = 4 * MOST_HOSTS


def read_groups(path: str, hosts: Sequence[str]) -> dict[str, str]:
    """The leaf switch of each of these hosts. The file may name more. Raises UsageError."""
    groups: dict[str, str] = {}
    named = 0
    for number, line in enumerate(decode_text(read_input(path, "groups file"), path).split("\n"), 1):
        where = f"{path}:{number}"
        group, lists = _parse(line.partition("#")[0].split(), where)
        for host in (host for text in lists for host in parse_hosts(text, where)):
            if (named := named + 1) > _MOST_NAMED:
                raise UsageError(f"{where}: the file names more than {_MOST_NAMED} hosts")
            if groups.setdefault(host.lower(), group) != group:
                raise UsageError(f"{where}: {host} is behind {groups[host.lower()]} already; give it one switch")
    if missing := [host for host in hosts if host.lower() not in groups]:
        raise UsageError(f"{path}: it names no switch for {fold_hosts(missing)}")
    return {host: groups[host.lower()] for host in hosts}


def _parse(words: Sequence[str], where: str) -> tuple[str, Sequence[str]]:
    """A switch and its lists of hosts. One of Slurm's that joins other switches has none."""
    fields = {key.lower(): value for key, _, value in (word.partition("=") for word in words if "=" in word)}
    if fields.get("switchname"):
        return fields["switchname"], [fields["nodes"]] if "nodes" in fields else []
    if fields or len(words) == 1:
        raise UsageError(f"{where}: write a switch and its hosts, as `leaf1 node[01-16]`")
    return words[0] if words else "", words[1:]
