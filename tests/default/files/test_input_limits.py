"""Input past a stated limit is refused at once, and what is below it costs no more than it must.

The caps are on CPU time and memory, which a busy machine doesn't change. Each is many times what is needed.
"""

import resource

import pytest

from hva.model.units import MiB


def capped():
    for kind, limit in (resource.RLIMIT_CPU, 10), (resource.RLIMIT_DATA, 512 * MiB), (resource.RLIMIT_NOFILE, 128):
        resource.setrlimit(kind, (limit, limit))


HOSTS = ",".join(f"node{number:05}" for number in range(60_000))
FILES = {
    "a dotted key": ("--config f", "a." * 30_000 + "b = 1", "f:1: a key may have at most 32 parts"),
    "a dotted table": ("--config f", "\n[" + '"a" . ' * 30_000 + "b]", "f:2: a key may have at most 32 parts"),
    "a dotted inline key": ("--config f", "x = {" + "'a'." * 30_000 + "b = 1}", "at most 32 parts"),
    "open quotes": ("--config f", '."\\"' * 500_000, "not TOML"),
    "a long key": ("--config f", "a" * 2_000_000 + " = 1", "f:1: a setting's name may have at most 300"),
    "many keys": ("--config f", "[floors]\n" + "".join(f"m{n} = 1\n" for n in range(60_000)) + "z = 0", "f:60002: bad"),
    "a line of hosts": ("-hosts @f", HOSTS, "several hosts need -n"),
    "open brackets": ("-hosts @f", "[," * 500_000, "neither a host nor a range"),
    "too many hosts": ("-hosts @f", f"{HOSTS}\nmore[00001-10000]", "f:2: more than 65536 hosts"),
    "many ranges of a switch": ("fleet --groups f", "leaf n[1-65536]\n" * 10_000, "more than 262144 hosts"),
    "a wide range": ("-hosts @f", "n[1-" + "0" * 1_000_000 + "9]", "range"),
    "many rows": ("--policy f", "a,NA\n" * 100_001, "f:100001: a policy may have at most 100000 rows"),
    "many terms": ("--policy f", "a,NA," + "gpu>0;" * 1_000_000, "f:1: a `when` may have at most 1000"),
    "stray quotes": ("--policy f", 'a,NA,,,,x",,"\n' * 20_000 + "b", "f:20001: 'b' has no class"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_large_file_is_read_or_refused_within_the_caps(hva, name):
    flags, text, message = FILES[name]
    (hva.folder / "f").write_text(text)
    run = hva(*flags.split(), preexec_fn=capped)
    assert (run.code, message in run.stderr, len(run.stderr) < 500) == (2, True, True), run.stderr[:500]


@pytest.mark.parametrize("flags", ["-n 100000", "-n 4000 -hosts a,b", "fleet -ppn 100000", "prove -n 1025"])
def test_more_ranks_than_a_host_may_have_are_refused(hva, flags):
    run = hva(*flags.split(), preexec_fn=capped)
    assert (run.code, "a host may have at most 1024 ranks" in run.stderr) == (2, True), run
