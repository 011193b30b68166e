"""The version, and the commit that this copy came from. It imports little, for `hva --version`."""

import os

VERSION = "0.2.0"


def banner() -> str:
    return f"hva {VERSION} (git {git_sha()})"


def git_sha() -> str:
    """The commit recorded at build time, or that of the checkout we run from, or `unknown`."""
    package = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120
    try:
        with open(f"{package}/git_sha.txt", encoding="ascii") as stamp:  # noqa: PTH123
            return stamp.read().strip()
    except OSError:
        return _head_of(f"{package}/../../.git") or "unknown"


def _head_of(repository: str) -> str:
    if not os.path.exists(repository):  # noqa: PTH110
        return ""
    import subprocess

    command = ["git", "--git-dir", repository, "rev-parse", "--verify", "--quiet", "--short=12", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    except OSError:
        return ""
