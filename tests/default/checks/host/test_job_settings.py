"""The job's settings: where they are read, and the GID and the network that they select."""

import errno
import json
import tarfile

import pytest

from hva.machine.files import Failure
from hva.machine.snapshot import MANIFEST
from hva.placement.gids import job_gid
from hva.placement.job_settings import nccl_number
from support.host import healthy, judge
from support.job_settings import causes, nvidia, summaries
from support.sysfs import V1, V2, roce_gids

HOST = ("--filter-category", "host/*")


@pytest.mark.parametrize(
    ("text", "number"), [("3", 3), (" 3 # v2\r", 3), ("0x10", 16), ("010", 8), ("true", 0), ("", -7), ("9" * 30, -7)]
)
def test_numbers_are_read_as_strtoll_does(text, number):
    assert nccl_number({"N": text}, "N", -7) == number


@pytest.mark.parametrize(
    ("environ", "index"),
    [
        ({}, 3),
        ({"NCCL_IB_GID_INDEX": "5"}, 5),
        ({"NCCL_IB_GID_INDEX": "9"}, 3),
        ({"NCCL_IB_ADDR_RANGE": "10.7.0.0/16"}, 5),
        ({"NCCL_IB_ADDR_RANGE": "10.7.0.1"}, 3),
        ({"NCCL_IB_ADDR_FAMILY": "AF_INET6"}, 6),
        ({"NCCL_IB_ROCE_VERSION_NUM": "1"}, 2),
    ],
)
def test_transfers_take_the_gid_of_the_job(environ, index):
    tree, more = nvidia(), {4: ("::ffff:10.7.0.1", V1), 5: ("::ffff:10.7.0.1", V2), 6: ("fd00::1", V2)}
    tree.port("mlx5_0", gids=roce_gids("10.0.0.1") | more)
    assert job_gid(tree.topology().nics[0].ports[0], environ).index == index


def test_the_environment_beats_the_users_file_which_beats_the_systems():
    files = {"/home/ada/.nccl.conf": "NCCL_A=user\nNCCL_B=user", "/etc/nccl.conf": "NCCL_A=x\nNCCL_B=x\nNCCL_C=system"}
    topology = nvidia(files, HOME="/home/ada", NCCL_A="shell").topology()
    assert [topology.setting(f"NCCL_{name}") for name in "ABC"] == [
        "NCCL_A=shell",
        "NCCL_B=user (from ~/.nccl.conf)",
        "NCCL_C=system (from /etc/nccl.conf)",
    ]


def test_nccl_conf_file_replaces_the_users_file_and_not_the_systems():
    files = {"/h/.nccl.conf": "NCCL_A=1", "/opt/job.conf": "NCCL_B=2", "/etc/nccl.conf": "NCCL_C=3"}
    environ = nvidia(files, HOME="/h", NCCL_CONF_FILE="/opt/job.conf").topology().environ
    assert environ == {"NCCL_B": "2", "NCCL_C": "3", "NCCL_CONF_FILE": "/opt/job.conf"}


def test_the_home_may_be_that_of_the_password_file():
    files = {"/etc/passwd": "ada:x:1000:9::/h:/bin/sh", "/proc/self/status": "Uid:\t1000", "/h/.nccl.conf": "NCCL_A=1"}
    assert nvidia(files).topology().environ == {"NCCL_A": "1"}


@pytest.mark.parametrize(("vendor", "own", "other"), [("nvidia", "nccl", "rccl"), ("amd", "rccl", "nccl")])
def test_each_library_reads_only_its_own_files(vendor, own, other):
    tree = healthy(vendor, HOME="/h")
    tree.files[f"/etc/{other}.conf"] = "NCCL_SOCKET_IFNAME=absent0"
    assert judge(tree).found == {(f"{other}.conf", "nccl-conf-misread", "warning")}
    tree.files |= {f"/etc/{own}.conf": "", f"/h/.{own}.conf": "NCCL_IB_GID_INDEX=9"}
    assert causes(tree) == {("gid-empty-slot", "error")}
    assert f"NCCL_IB_GID_INDEX=9 (from ~/.{own}.conf)" in summaries(tree)


@pytest.mark.parametrize(
    ("content", "severity", "words"),
    [
        (b"export NCCL_IB_TC=106", "warning", "nccl.conf:1 starts with `export`"),
        (b"# site\n  NCCL_IB_TC=106", "warning", "nccl.conf:2 starts with a space"),
        (b"NCCL_IB_TC = 106", "warning", "a space before the `=`"),
        (b"NCCL_IB_TC: 106", "warning", "has no `=`"),
        (b"\xef\xbb\xbfNCCL_IB_TC=106", "warning", "byte-order mark"),
        ("NCCL_IB_TC=106".encode("utf-16"), "warning", "UTF-16"),
        ("NCCL_IB_TC=106".encode("utf-16-be"), "warning", "UTF-16"),
        (b"# site\rNCCL_IB_TC=106\r", "warning", "CR alone"),
        (b"NCCL_IB_TC=0\nNCCL_IB_TC=106", "warning", "the first value counts: '0'"),
        (b'NCCL_IB_TC="106"', "warning", "has quotes"),
        (b"NCCL_SOCKET_IFNAME=eth0, bond0", "warning", "has a space"),
        (b"NCCL_SOCKET_IFNAME='eth0'", "error", "has quotes"),
        (b"NCCL_SOCKET_IFNAME=eth0\r\n", "error", "CRLF"),
        (b"NCCL_SOCKET_IFNAME=eth0 # front end", "error", "a comment after the value"),
        (b"NCCL_IB_HCA=mlx5_0, mlx5_1", "error", "has a space"),
        (b"NCCL_SOCKET_IFNAME=^lo,docker0 ", "warning", "has a space"),
        (b"NCCL_TOPO_FILE=$HOME/topo.xml", "warning", "only a shell would expand"),
    ],
)
def test_a_line_that_nccl_misreads_is_named_with_its_cause(content, severity, words):
    (finding,) = judge(nvidia({"/etc/nccl.conf": content})).results["nccl_conf_files_mean_what_they_say"].findings
    assert (finding.cause, finding.severity) == ("nccl-conf-misread", severity)
    assert words in finding.summary


def test_what_nccl_reads_as_meant_is_no_finding():
    tree = nvidia({"/etc/nccl.conf": b"# caf\xe9\r\n#NCCL_NET=x\r\n\r\nNCCL_IB_GID_INDEX=3 # v2\r\nNCCL_IB_TC=106\r\n"})
    assert (judge(tree).found, tree.topology().environ["NCCL_IB_TC"]) == (set(), "106")


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "No such file"), (Failure(errno.EACCES), "Permission denied"), (b"#" * (2 << 20), "above 1 MiB")],
    ids=["absent", "forbidden", "huge"],
)
def test_a_named_file_of_settings_that_cannot_be_read_warns(content, words):
    tree = nvidia({"/opt/job.conf": content} if content else {}, NCCL_CONF_FILE="/opt/job.conf")
    assert causes(tree) == {("nccl-file-unreadable", "warning")}
    assert words in summaries(tree)


def test_a_snapshot_replays_the_users_settings_and_keeps_nothing_else_of_the_user(hva, tmp_path):
    files = {
        "/home/secret-user/.nccl.conf": "# secret-note\nTOKEN=secret\nexport NCCL_IB_TC=1\nNCCL_SOCKET_IFNAME=bond0\n",
        "/etc/nccl.conf": "KEY=secret\nNCCL_GRAPH_FILE=/opt/absent.xml",
        "/etc/passwd": "secret-user:x:7:7::/home/secret-user:/bin/sh",
        "/proc/self/status": "Uid:\t7\nCapEff:\t0",
    }
    nvidia(files, HOME="/home/secret-user").save(tmp_path / "tree")
    assert hva("snapshot", "saved.tar.gz", "--sysroot", "tree").code == 0
    direct, replay = (
        [each["summary"] for each in hva("--sysroot", saved, *HOST).report["findings"]]
        for saved in ("tree", "saved.tar.gz")
    )
    assert (len(direct), replay) == (3, direct)
    with tarfile.open(tmp_path / "saved.tar.gz") as archive:
        archive.fileobj.seek(0)
        assert b"secret" not in archive.fileobj.read()


def test_a_file_that_an_older_snapshot_lacks_is_not_covered(hva, tmp_path):
    environ = {"NCCL_GRAPH_FILE": "/opt/graph.xml", "NCCL_CONF_FILE": "/opt/job.conf", "GLOO_SOCKET_IFNAME": "bond0"}
    tree = nvidia().save(tmp_path / "tree")
    (tree / MANIFEST).write_text(json.dumps({"format": 1, "hva_version": "1.0.0", "environ": environ}))
    assert hva("snapshot", "again.tar.gz", "--sysroot", "tree").code == 0
    for saved in ("tree", "again.tar.gz"):
        run = hva("--sysroot", saved, *HOST)
        assert (run.code, run.report["findings"]) == (0, []), run
        assert run.with_status("na") >= {"nccl_xml_files_describe_this_host", "nccl_conf_files_mean_what_they_say"}


@pytest.mark.parametrize(
    ("environ", "found"),
    [
        ({"NCCL_NET": "IB"}, set()),
        ({"NCCL_NET": "AWS Libfabric"}, set()),
        ({"NCCL_IB_DISABLE": "false"}, set()),
        ({"NCCL_NET": "Socket"}, {("nccl-transport-disabled", "warning")}),
        ({"NCCL_NET_GDR_LEVEL": "LOC"}, {("nccl-transport-disabled", "warning")}),
        ({"NCCL_NET": "gIB", "NCCL_NET_PLUGIN": "none"}, {("nccl-net-unavailable", "error")}),
        ({"NCCL_NET": ""}, {("nccl-net-unavailable", "error")}),
    ],
)
def test_the_network_that_nccl_is_told_to_use(environ, found):
    assert causes(nvidia(**environ)) == found


def test_rdma_that_is_demanded_must_be_there():
    tree = nvidia(NCCL_NET="IB")
    tree.contain("/dev/nvidiactl", "/dev/nvidia0", "/dev/nvidia1")
    assert ("nccl-net-unavailable", "error") in causes(tree)


def test_a_hook_does_not_read_its_own_users_file(hva):
    source = """
        from hva import Machine, host_check

        @host_check("site")
        def says_the_class(machine: Machine):
            machine.note(machine.environ.get("NCCL_IB_TC", "unset"))
    """
    for name in (".nccl.conf", ".rccl.conf"):
        hva.write(name, "NCCL_IB_TC=106")
    # The lane's PYTHONPATH hides the user's files.
    env = {"HOME": hva.folder, "PYTHONPATH": ""}
    flags = "--backend", "sim-cuda", "--checks", hva.write("site.py", source), "--filter-category", "host/site"
    notes = [
        hva(*command, *flags, "--report", "report.json", env=env).checks["says_the_class"]["reason"]
        for command in ((), ("hook", "npd", "--timeout", "120"))
    ]
    assert notes == ["106", "unset"]


def test_a_range_that_holds_no_address_of_the_port_is_named_as_the_cause():
    found = judge(nvidia(NCCL_IB_ADDR_RANGE="192.168.0.0/16")).findings
    assert {(each.cause, each.remedy) for each in found} == {
        ("gid-link-local", "correct NCCL_IB_ADDR_RANGE, or unset it")
    }
