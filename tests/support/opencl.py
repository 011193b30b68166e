"""Runs statements against the OpenCL back end, in a process of their own: one that has used OpenCL can't fork."""

import os
import subprocess
import sys
import textwrap

from support.cli import PATIENCE_S

IMPORTS = """
import contextlib, sys, threading
from ctypes import addressof, c_uint32, c_uint64, c_void_p
from hva.drivers.errors import DriverError
from hva.drivers.gpu.backend import Copy, Launch, Memset
from hva.drivers.gpu.kernels import image
from hva.drivers.gpu.opencl import has_platform, list_devices, open_backend
from hva.model.facts import CpuPlatform

def working_platform():
    for platform in (CpuPlatform(bundled, index) for bundled in (True, False) for index in range(4)):
        if has_platform(platform) and list_devices(platform):
            with contextlib.suppress(DriverError):
                open_backend(0, platform).module_load(image("basic", "opencl"))
                return platform
    sys.exit("this lane needs an OpenCL runtime that works on this CPU, such as Debian's pocl-opencl-icd")
"""
ON_THE_CPU = """
gpu = open_backend(0, working_platform())

def launch(name, *args, shared=0, stream=None, source=image("basic", "opencl")):
    gpu.submit(Launch(gpu.module_function(gpu.module_load(source), name), 3, 32, args, shared), stream)

def words(address, count):
    result = (c_uint32 * count)()
    gpu.submit(Copy(addressof(result), address, 4 * count, "d2h"))
    return list(result)
"""


def run(*parts, env=None):
    """Fails the test unless they run to their end."""
    script = "\n".join(map(textwrap.dedent, [IMPORTS, *parts]))
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=PATIENCE_S, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
