"""Fuzzes one of hva's own parsers with atheris: fuzz.py TARGET [libFuzzer's flags].

An input must be read, or be refused with a UsageError of one short line. Anything else is a finding.
"""

import gzip
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["hva", "ClusterShell", "tarfile"], exclude=["hva.checks.gpu"]):
    from hva.agent import catalogue
    from hva.drivers import linux
    from hva.files.config import load_config
    from hva.files.hosts import parse_hosts
    from hva.fleet.groups import read_groups
    from hva.gate.authoring import idle_rows
    from hva.gate.conditions import parse_when
    from hva.gate.policy import parse_policy
    from hva.kit.host import questions
    from hva.kit.host.questions import device_lines
    from hva.machine.files import Link, Root
    from hva.machine.snapshot import MANIFEST, Sysroot, answer_path, open_sysroot, pack
    from hva.machine.topology import host_name, read_topology
    from hva.model.environment import Environment, RdmaDevice
    from hva.model.errors import UsageError
    from hva.model.facts import HostFacts
    from hva.model.hosts import fold_hosts
    from hva.model.settings import Settings
    from hva.placement.environment import environment_of
    from hva.placement.ranks import place, placement_findings
    from support.host import healthy, judge_files

    catalogue.load_builtin()

import msgspec

from hva.placement.scope import expected_runtime

FOLDER = tempfile.TemporaryDirectory(prefix="hva-fuzz-")
FILE = Path(FOLDER.name, "input")
TREES = [healthy(vendor, gpus=2, NCCL_IB_HCA="mlx5", CUDA_VISIBLE_DEVICES="0,1") for vendor in ("amd", "nvidia")]
ROOTS = [tree.root() for tree in TREES]
ENVIRONMENT = Environment(rocm_version="7.1", rdma_devices=(RdmaDevice(device="a", fw_ver="28.40"),))
TERMS = parse_when("rocm>7;cuda>12;driver>5;fw>28;gpu>1")


def saved(data):
    FILE.write_bytes(data)
    return str(FILE)


def policy(data):
    read = parse_policy(data, "p.csv")
    idle_rows(read, ["Memset_Sync", "vat_rdma_write"])
    for term in (term for row in read.rows for term in row.terms):
        term.holds(ENVIRONMENT, applies=True)


def when(data):
    terms = ()
    with suppress(ValueError):
        terms = parse_when(data.decode(errors="replace"))
    for term in terms:
        term.holds(ENVIRONMENT, applies=True)


def hosts(data):
    if b"@" not in data:  # It would name another file.
        names = parse_hosts(f"@{saved(data)}", "-hosts")
        if len(names) < 300:
            assert sorted(parse_hosts(fold_hosts(names), "folded")) == sorted(names)


def groups(data):
    if b"@" not in data:
        read_groups(saved(data), ["node01"])


def settings(data):
    load_config(saved(data), [])


def judge(machine):
    facts = HostFacts(name=host_name(machine.root), topology=read_topology(*machine))
    facts = msgspec.structs.replace(facts, runtime=expected_runtime(facts.topology))
    placement = place(facts, Settings(), 0)
    placement_findings(facts, Settings(), [placement])
    environment = environment_of(facts, placement)
    for term in TERMS:
        term.holds(environment, applies=True)
    msgspec.msgpack.encode((facts, environment))
    for name, result in judge_files(machine, facts).results.items():
        assert result.failed_by != "exception", f"{name}: {result.reason}"


def kernel_log(data):
    """One read of /dev/kmsg gives one record, as one of a packet pipe does."""
    source, sink = os.pipe2(os.O_DIRECT | os.O_NONBLOCK)
    try:
        for record in filter(None, data.split(b"\0")[:8]):
            os.write(sink, record[:4096])
        log = device_lines(list(linux.records_in(source)))
    finally:
        os.close(source)
        os.close(sink)
    judge(Sysroot(ROOTS[1].changed({answer_path("kernel-log"): msgspec.json.encode(log)}), {}))


def snapshot(data):
    machine = open_sysroot(saved(data))
    read_topology(*machine)


def snapshot_files(data):
    """Two bytes choose a file or a variable of a healthy machine, and the rest replaces it."""
    tree, root = TREES[sum(data[:1]) % 2], ROOTS[sum(data[:1]) % 2]
    names = [*tree.files, *tree.environ]
    name, content = names[int.from_bytes(data[:2], "little") // 2 % len(names)], data[2:]
    text = content.decode(errors="replace")
    if name in tree.environ:
        judge(Sysroot(root, tree.environ | {name: text}))
    elif name.startswith("/hva-answers"):
        changed = root.changed({name: content})
        questions.QUESTIONS[Path(name).stem].saved_answer(changed)
        judge(Sysroot(changed, tree.environ))
    else:
        judge(Sysroot(root.changed({name: Link(text) if isinstance(tree.files[name], Link) else content}), {}))


def manifest(data):
    Path(FOLDER.name, MANIFEST).write_bytes(data)
    judge(open_sysroot(FOLDER.name))


def _files_as_seeds():
    for side, tree in enumerate(TREES):
        for number, value in enumerate([*tree.files.values(), *tree.environ.values()]):
            content = value.target if isinstance(value, Link) else value
            content = content.encode() if isinstance(content, str) else content
            yield (2 * number + side).to_bytes(2, "little") + (content if isinstance(content, bytes) else b"")


def _small_archive():
    root = Root(None, {"/proc/sys/kernel/hostname": "a", "/sys/class/infiniband/x": Link("../y")}).recording()
    read_topology(root, {})
    return pack(root.seen, {})


SEEDS = {
    policy: [b'test;class\n"a*";KNOWN_FAILURE;"rocm<7;!sym:x";pass;T-1;"b\n""c"""\n# d\n[a-c]?,NA,applies,,,e, f'],
    when: [b"rocm >= 7.1-rc;gpu<4;!sym:libionic;!applies;fw!=28.40"],
    hosts: [b"node[01-04,7],login # a\nr[1-2]n[1-8/2]\n10.0.0.[1-3],fe80::1%eth0"],
    groups: [b"leaf1 node[01-02] a,b\nSwitchName=s1 Nodes=n[1-3]\nSwitchName=top Switches=s[1-2] # c"],
    settings: [b'timeout_scale = 2\nnics = ["a", "b"]\n[floors]\n"a.b" = 1e3\n[expect]\ngpus = 0x8'],
    kernel_log: [
        f"4,1,2,-;NVRM: Xid (PCI:{TREES[1].gpus[0].bdf[:-2]}): 48, a\n K=v\0".encode()
        + b"3,2,3,-;DMAR: [DMA Read] Request device [17:00.0] IO_PAGE_FAULT amdgpu: uncorrectable error",
        b"3,3,4,-;nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 3\0"
        + b"3,4,5,-;mlx5_core 0000:18:00.0: Fatal error 1 detected\0"
        + b"3,5,6,-;pcieport 0000:01:00.0: DPC: containment event\0"
        + b"3,6,7,-;EDAC MC0: 1 UE on A1",
    ],
    snapshot: [_small_archive(), gzip.decompress(_small_archive()).rstrip(b"\0") + bytes(1024)],
    snapshot_files: _files_as_seeds(),
    manifest: [b'{"format": 1, "environ": {"NCCL_IB_HCA": "^=a:1"}, "errors": {"/sys/class/infiniband/a": "EPERM"}}'],
}


def main():
    targets = {target.__name__: target for target in SEEDS}
    if len(sys.argv) < 2 or sys.argv[1] not in targets:
        sys.exit(f"usage: fuzz.py {'|'.join(targets)} [-max_total_time=SECONDS]")
    target = targets[sys.argv[1]]
    corpus = Path(".cache/fuzz", target.__name__)
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[target]):
        (corpus / f"seed-{number}").write_bytes(seed)

    def one_input(data):
        refusal = ""
        try:
            target(data)
        except UsageError as error:
            refusal = str(error)
        assert len(refusal) < 2000, refusal

    flags = [
        "-max_total_time=180",
        "-timeout=10",
        "-len_control=10",
        "-rss_limit_mb=1024",
        f"-artifact_prefix={corpus}-",
    ]
    atheris.Setup([sys.argv[0], *flags, *sys.argv[2:], str(corpus)], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
