"""The OpenCL back end: any vendor's GPU, or a CPU that stands in for one."""

from hva.drivers.gpu.opencl.backend import open_backend
from hva.drivers.gpu.opencl.devices import has_platform, list_devices

__all__ = ["has_platform", "list_devices", "open_backend"]
