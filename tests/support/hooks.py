"""A simulated machine for hooks, whose faults a test switches on and off with files."""

import os
import shlex
from pathlib import Path

from support.cli import COMMAND, ROOT

# The simulator's third GPU.
BAD_GPU = "51a0:5b:00.0"
# `broken` holds the reason of the check's failure on that GPU. Each context that is opened leaves its GPU in `opened`.
_SITE = f"""
    import os, signal
    from pathlib import Path
    from hva import Gpu, check
    from hva.drivers.call_hooks import in_flight
    from hva.kit.gpu import fixture
    from hva.model.occupancy import GpuLoad
    from hva.agent import occupancy

    HERE, connect = Path(FOLDER), fixture.connect

    def recording(runtime, ordinal):
        with (HERE / "opened").open("a") as file:
            print(runtime.devices[ordinal].bdf.lower(), file=file)
        return connect(runtime, ordinal)

    fixture.connect = recording
    if (HERE / "busy").exists():
        occupancy.read_loads = lambda facts, ordinals: {{n: GpuLoad(percent=97 * (n == 2)) for n in ordinals}}

    @check(category="site/x", level="quick", scope="gpu", timeout_s=600)
    def sums_are_right(gpu: Gpu):
        if gpu.device.bdf.lower() == "{BAD_GPU}":
            assert not (HERE / "broken").exists(), (HERE / "broken").read_text()
            if (HERE / "hung").exists():
                print(os.getpid(), file=(HERE / "beacon").open("w"), flush=True)
                with in_flight("hipStreamSynchronize"):
                    signal.pause()

    @check(category="site/x", level="quick", disruptive=True)
    def resets(gpu: Gpu):
        raise AssertionError("a hook ran a disruptive check")
"""


def machine_flags(hva):
    site = hva.folder / hva.write("site.py", _SITE.replace("FOLDER", repr(str(hva.folder))))
    return "--backend", "sim-hip", "--checks", str(site), "--filter-category", "site/*"


def opened(hva):
    """The GPUs on which a context was opened since the last call."""
    file = hva.folder / "opened"
    gpus = set(file.read_text().split()) if file.exists() else set()
    file.unlink(missing_ok=True)
    return gpus


def installed(hva, example, *flags):
    """A copy of an example that calls our hva, with further flags. hva's stderr goes to `remarks`."""
    words = shlex.join(map(str, flags))
    variables = " ".join(f"{name}={os.environ[name]}" for name in ("HVA_LOCK_DIR", "SLURM_CONF") if name in os.environ)
    command = f'{variables} exec {shlex.join(COMMAND)} "$@" {words} 2>{hva.folder}/remarks'
    program = hva.folder / hva.write("hva", f"#!/bin/sh\n{command}\n")
    text = (ROOT / "examples" / example).read_text().replace("/opt/hva/bin/hva", str(program))
    copy = hva.folder / Path(example).name
    copy.write_text(text.replace("gpus=8", "gpus=1").replace("logger --tag hva --", f"echo >>{hva.folder}/log"))
    for each in (program, copy):
        each.chmod(0o755)
    return copy
