"""HIP's and CUDA's functions, constants and structs, side by side.

A family is a module of this package with a list named `DECLARATIONS`. Adding the file is enough.
"""

import pkgutil
from functools import cache
from importlib import import_module

from hva.drivers.gpu.tables._declare import ALWAYS, Constant, Declaration, Function, Layout, Vendor, Version

__all__ = ["ALWAYS", "Constant", "Declaration", "Function", "Layout", "Vendor", "Version", "declarations"]


@cache
def declarations(vendor: Vendor) -> tuple[Declaration, ...]:
    """Returns all that the families declare for one vendor."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    rows = [row for name in names for row in import_module(f"{__name__}.{name}").DECLARATIONS]
    return tuple(row[vendor] for row in rows if vendor in row)
