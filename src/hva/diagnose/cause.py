"""One row of the table of causes."""

from typing import NamedTuple


class Cause(NamedTuple):
    """`code` is a finding's `cause`. Sites match on it, so it never changes."""

    code: str
    title: str
    # What a user of NCCL or RCCL sees, in the words that they would search for.
    symptoms: str
    remedy: str
    # If not, it is of the command, its files or hva's process: no part is called bad, and no node is drained.
    of_the_machine: bool = True
