"""A plain run on several hosts sends data across their fabric, or says why it didn't."""

import pytest

from hva.model.fleet import HOST_MEMORY_CHECK
from support.fleet import MADE_UP, environment_for, errors_of

HOSTS = [f"127.0.0.{number}" for number in range(1, 5)]


def plain(hva, trouble, hosts, ranks, *flags):
    flags = "-n", ranks, "-ppn", ranks // hosts, "-hosts", ",".join(HOSTS[:hosts]), *flags
    return hva(*MADE_UP[1:], *flags, env=environment_for(trouble))


def test_the_ports_of_the_ranks_are_swept(hva):
    run = plain(hva, {}, 4, 8)
    assert (run.code, run.report["fleet"], run.report["sweep"]["ports"]) == (0, None, 8), run
    assert run.checks[HOST_MEMORY_CHECK]["status"] == "pass"
    assert any(line.startswith("sweep: 4 host(s); 8 port(s)") for line in run.lines)


def test_a_bad_port_fails_the_run_and_is_named_alone(hva):
    run = plain(hva, {"127.0.0.3/mlx5_0": "mute"}, 4, 4, "--set", "diagnose=false")
    assert (run.code, {part for part, _ in errors_of(run)}) == (1, {"127.0.0.3/mlx5_0"}), run


@pytest.mark.parametrize("hosts", [2, 3])
def test_a_policy_that_lacks_the_pair_checks_and_the_quick_level_do_not_leave_them_out(hva, hosts):
    run = plain(
        hva, {}, hosts, hosts, "--level", "quick", "--policy", hva.write("site.csv", "pair_own_check,MUST_PASS")
    )
    assert (run.code, run.checks[HOST_MEMORY_CHECK]["status"]) == (0, "pass"), run


@pytest.mark.parametrize("hosts", [2, 3])
def test_a_host_that_cannot_use_its_ports_fails_the_run(hva, hosts):
    run = plain(hva, {"127.0.0.2/mlx5_0": "withheld"}, hosts, hosts)
    assert (run.code, errors_of(run)) == (1, {("the fabric", "nothing-paired")}), run


@pytest.mark.parametrize("hosts", [2, 3])
@pytest.mark.parametrize(
    ("glob", "why"),
    [("pair_*", "they have no RDMA fabric"), ("pair_site", f"the filters leave {HOST_MEMORY_CHECK} out")],
)
def test_a_run_whose_data_crossed_nothing_says_so(hva, hosts, glob, why):
    site = hva.write("site.py", "from hva import check\n@check(category='site/x')\ndef pair_site(): ...")
    run = hva("--checks", site, "--filter", glob, "-n", hosts, "-hosts", ",".join(HOSTS[:hosts]), "--quiet")
    assert run.code == 0, run
    assert f"not covered: the fabric: no data crossed between the hosts: {why}" in run.stderr
