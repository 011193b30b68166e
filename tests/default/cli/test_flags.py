"""The flags that place ranks on hosts."""

import pytest

from hva.cli import worker
from hva.cli.flags import add_shared_flags, settings_from
from hva.cli.parser import Parser
from hva.model.errors import UsageError
from hva.model.hosts import fold_hosts
from hva.model.settings import FORWARDED_BY_DEFAULT
from support.hosts import secret_file

SRUN = "--remote-launcher srun -n 2"


@pytest.fixture(autouse=True)
def _in_an_allocation(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[08-10],m1")
    monkeypatch.chdir(tmp_path)


def settings_of(flags):
    parser = Parser("hva", "")
    add_shared_flags(parser)
    return settings_from(parser.parse(flags.split(" ") if flags else []), ["hva"])


@pytest.mark.parametrize(
    ("flags", "hosts", "per_host"),
    [
        ("", "localhost", 1),
        ("-hosts b", "b", 1),
        ("-np 3 --hosts b,a", "b a", 2),
        ("--np 4 --ppn 1 -hosts z,node[09-10,2],::1", "z node2 node09 node10", 1),
        ("-n 4 -hosts r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2", 1),
        ("-n 5 -hosts a,b,c", "a b c", 2),
        ("-n 8 --remote-launcher srun", "n08 n09 n10 m1", 2),
        (f"{SRUN} -hosts m1,n09", "m1 n09", 1),
    ],
)
def test_ranks_fill_the_hosts_in_the_order_given(flags, hosts, per_host):
    settings = settings_of(flags)
    assert (list(settings.hosts_with_ranks), settings.ranks_per_host) == (hosts.split(), per_host)


def test_a_host_file_may_have_comments_ranges_and_windows_line_ends(tmp_path):
    (tmp_path / "rack").write_bytes(b"\xef\xbb\xbf# rack 1\r\nb[1-2], a  # spare\r\n\r\nc,\r\n")
    assert settings_of("-n 5 -hosts first,@rack").hosts == ("first", "b1", "b2", "a", "c")


@pytest.mark.parametrize(
    ("text", "message"),
    [("a\nb\nA\n", "rack:3: A is named twice"), ("a slots=8\n", "rack:1: 'a slots=8'"), ("# none\n", "names no host")],
)
def test_a_bad_host_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "rack").write_text(text)
    with pytest.raises(UsageError, match=message):
        settings_of("-n 2 -hosts @rack")


def test_a_folded_list_reads_back():
    hosts = {"n01", "n02", "n03", "n7", "login", "10.0.0.1", "10.0.0.2", "::1", "fe80::1%eth0"}
    assert "n[7,01-03]" in fold_hosts(hosts)
    assert set(settings_of(f"-n 9 -hosts {fold_hosts(hosts)}").hosts) == hosts


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-hosts=", "name is empty"),
        ("-n 2 -hosts a,,b", "name is empty"),
        ("-n 2 -hosts a,", "name is empty"),
        ("-n 2 -hosts a,a", "a is named twice"),
        ("-n 3 -hosts n[1-2],n2", "n2 is named twice"),
        ("-hosts a,b", "several hosts need -n"),
        ("--remote-launcher srun", "several hosts need -n"),
        ("-n 5 -ppn 2 -hosts a,b", "no room for -n 5"),
        ("-n 4 -hosts a,b --hca x,y,z", "--hca has 3 values"),
        ("-n 2 -hosts a,b --device 0,1", "--device has 2 values"),
        ("-hosts=-v", "neither a host nor a range"),
        ("-hosts a;b", "neither a host nor a range"),
        ("-hosts ./nodes", "neither a host nor a range"),
        ("-hosts me@a", "--ssh-user names the user"),
        ("-hosts n[1-", "neither a host nor a range"),
        ("-hosts n[3-1]", "bad range"),
        ("-hosts n[]", "bad range"),
        ("-hosts n[1-99999999999]", "more than 65536 hosts"),
        ("-hosts @absent", "absent: cannot read the host file"),
        ("--remote-launcher rsh", "invalid choice"),
        (f"{SRUN} --ssh-user me", "--ssh-user is for --remote-launcher ssh"),
        (f"{SRUN} --forward-env A", "--forward-env is for"),
        (f"{SRUN} --forward-env=", "--forward-env is for"),
        (f"{SRUN} --no-forward-env", "--no-forward-env is for"),
        (f"{SRUN} -hosts n09,n11", "n11 is not in this job's allocation"),
        ("--forward-env *", "neither a variable's name"),
        ("--forward-env A,,B", "neither a variable's name"),
        ("--forward-env 1A", "neither a variable's name"),
        ("--forward-env A*B", "neither a variable's name"),
        ("--forward-env A=1", "neither a variable's name"),
        ("--forward-env A --no-forward-env", "not allowed with"),
        ("--remote-binary=", "--remote-binary"),
        ("--ssh-user=", "--ssh-user"),
        ("--port 65536", "--port"),
        ("--launch-timeout 0", "--launch-timeout"),
        ("--launch-timeout nan", "--launch-timeout"),
        ("--secret-file s", "--secret-file is for --remote-launcher external"),
        ("--remote-launcher external --port 1", "needs --port and --secret-file"),
        ("--remote-launcher external --port 1 --secret-file -", "only a worker reads it from standard input"),
        ("--remote-launcher external --port 1 --secret-file absent", "absent: cannot read the secret file"),
    ],
)
def test_a_mistake_is_a_usage_error(flags, message):
    with pytest.raises(UsageError) as refusal:
        settings_of(flags)
    assert message in str(refusal.value)


def test_srun_needs_an_allocation(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID")
    with pytest.raises(UsageError, match="needs SLURM_JOB_ID"):
        settings_of(SRUN)


@pytest.mark.parametrize(
    ("flags", "entries"),
    [
        ("", FORWARDED_BY_DEFAULT),
        ("--forward-env A,B_*", ("A", "B_*")),
        ("--forward-env=", ()),
        ("--no-forward-env", ()),
    ],
)
def test_a_list_of_variables_replaces_the_default_one(flags, entries):
    assert settings_of(flags).launcher.forward_env == entries


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--join 127.0.0.1:1", "must be given together"),
        ("--join 127.0.0.1 --secret-file short", "not HOST:PORT"),
        ("--join 127.0.0.1:1 --secret-file short", "at least 16 characters"),
        ("--join 127.0.0.1:1 --secret-file public", "every user can read"),
        ("--deadline-sec -1", "--deadline-sec"),
        ("--policy p.csv", "unknown argument"),
    ],
)
def test_a_workers_mistake_is_a_usage_error(tmp_path, flags, message):
    secret_file(tmp_path, "guess", "short")
    secret_file(tmp_path, name="public").chmod(0o644)
    with pytest.raises(UsageError, match=message):
        worker.main(["--worker", *flags.split()])


def test_a_name_with_a_longer_number_than_a_range_takes_is_folded_as_it_is():
    assert fold_hosts(["n" + "9" * 110, "n1", "n2"]) == "n[1-2],n" + "9" * 110


@pytest.mark.parametrize(
    ("pattern", "hosts"),
    [("node1[9-10]", "node19 node110"), ("n0[9-10]", "n09 n010"), ("n[1-2]" + "2" * 18, f"n1{'2' * 18} n{'2' * 19}")],
)
def test_digits_beside_a_range_stay_out_of_it_as_in_slurm(pattern, hosts):
    assert settings_of(f"-n 2 -hosts {pattern}").hosts == tuple(hosts.split())
