"""Says what a host's name is, and folds a list of them."""

import re
from collections.abc import Iterable

# A name that can't be taken for an option, a path or shell syntax.
HOST_NAME = re.compile(r"[A-Za-z0-9_:][A-Za-z0-9_.:%+-]{0,252}")


def fold_hosts(hosts: Iterable[str]) -> str:
    """Folds host names into their shortest sorted list. Slurm and `-hosts` both read it."""
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    names = dict.fromkeys(hosts)
    # A report may hold any text as a host's name, and NodeSet would read some of it as operators or refuse it.
    odd = [name for name in names if not HOST_NAME.fullmatch(name) or re.search("[0-9]{19}", name)]
    folded = str(NodeSet.fromlist(names.keys() - odd, resolver=RESOLVER_NOGROUP))
    return ",".join(filter(None, (folded, *odd)))
