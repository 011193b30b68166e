"""The tools with which a check has a NIC read and write GPU memory. docs/extend/api.md introduces it."""

from hva.kit.gpudirect.regions import GpuRegion, gpu_region, register
from hva.kit.gpudirect.routes import advertised_routes, reachable, why_unreachable

__all__ = ["GpuRegion", "advertised_routes", "gpu_region", "reachable", "register", "why_unreachable"]
