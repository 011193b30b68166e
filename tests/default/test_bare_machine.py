"""The lane must give the same answers on a machine that has a GPU or a NIC, and leave those alone."""

import subprocess
import sys

import pytest

from hva.drivers.errors import LibraryError
from hva.drivers.gpu import libraries
from hva.drivers.verbs.tables import LIBIBVERBS
from hva.machine.files import Root

PCI = "/sys/bus/pci/devices"


def test_neither_the_tests_nor_the_commands_that_they_start_see_the_pci_bus():
    script = f"from hva.machine.files import Root; print(Root().exists({PCI!r}), Root().exists('/proc/meminfo'))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False True\n"
    assert not Root().exists(PCI)


@pytest.mark.parametrize("library", [libraries.cuda(), libraries.hip(), LIBIBVERBS], ids=lambda each: each.override)
def test_no_vendors_library_loads(library):
    with pytest.raises(LibraryError, match="hidden-from-the-tests"):
        library.address_of("main")


def test_a_real_run_imports_neither_the_simulator_nor_numpy(hva):
    source = """
        import sys
        from hva import check

        @check(category="site/x")
        def in_a_worker():
            assert "hva.kit.gpudirect.routes" in sys.modules
            assert "hva.drivers.gpu.sim" not in sys.modules
            assert "numpy" not in sys.modules
    """
    flags = "--checks", hva.write("site.py", source), "--filter-category", "site/*"
    run = hva(*flags, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert run.with_status("pass") == {"in_a_worker"}, run.stdout
    assert "hva.agent.supervisor" in run.stderr
    assert "hva.drivers.gpu.sim" not in run.stderr
