import pytest

from support.sysfs import node

# Workers are forked from the process that loads a checks file, so this makes them read a built tree.
SITE = """
    import hva.agent.worker
    from hva import check
    from hva.machine.snapshot import open_sysroot

    hva.agent.worker.open_once = lambda path: open_sysroot({tree!r})

    @check("nothing", category="site/smoke")
    def nothing():
        pass
"""


@pytest.fixture
def run(hva, tmp_path):
    """Runs on two NICs, of which the second is down and was declared part of the fabric."""
    tree = node(0)
    tree.nic("built0")
    tree.nic("built1")
    tree.port("built1", state="1: DOWN")
    site = hva.write("site.py", SITE.format(tree=str(tree.save(tmp_path / "node"))))
    return lambda *flags: hva("--checks", site, "--nics", "built*", *flags)


def causes(run):
    return [finding["cause"] for finding in run.report["findings"]]


def test_a_down_port_does_not_fail_a_run_that_is_not_about_nics(run):
    done = run("--filter", "nothing")
    assert (done.code, causes(done)) == (0, [])
    assert done.report["nodes"][0]["topology"]["hca"] == "built0"


def test_a_down_port_fails_a_run_of_verbs_checks(run):
    done = run("--filter-category", "verbs/foundation")
    assert done.code == 1
    assert "port-down" in causes(done)
