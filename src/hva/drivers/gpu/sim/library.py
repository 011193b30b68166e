"""The stand-in for libamdhip64 or libcuda, which exports Python functions as a vendor's C functions.

A parameter's annotation gives its C type.
"""

import ctypes
import importlib
import os
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar, get_type_hints

from hva.drivers.gpu.sim import calls, variants
from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.status import Api, RefusalError, Status, require

Int = Annotated[int, ctypes.c_int32]
Unsigned = Annotated[int, ctypes.c_uint32]
Size = Annotated[int, ctypes.c_uint64]
# A pointer or a handle; 0 for NULL.
Address = Annotated[int, ctypes.c_uint64]
Text = Annotated[bytes | None, ctypes.c_char_p]

Function = TypeVar("Function", bound=Callable[..., Any])


class Out:
    """A pointer to a result. NULL is refused before the call has any effect."""

    ctype: ClassVar[Any]
    optional = False

    def __init__(self, address: int) -> None:
        require(address or self.optional, "a result pointer is NULL")
        self.address = address

    def set(self, value: float) -> None:
        if self.address:
            self.ctype.from_address(self.address).value = value


class Out32(Out):
    ctype = ctypes.c_int32


class Out64(Out):
    ctype = ctypes.c_uint64


class OutFloat(Out):
    ctype = ctypes.c_float


class Optional32(Out32):
    optional = True


class Optional64(Out64):
    optional = True


def write_text(address: int, capacity: int, text: str) -> None:
    """Fills a caller's buffer with as much of the text as fits before a NUL."""
    require(address and capacity > 0, "no room for the text")
    data = text.encode()[: capacity - 1] + b"\0"
    ctypes.memmove(address, data, len(data))


@dataclass(frozen=True)
class Export:
    function: Callable[..., Any]
    before_init: bool

    def prototype(self) -> tuple[list[Any], Any]:
        """Returns the parameters' C types or `Out` classes, and the result's C type unless it is an error code."""
        hints = get_type_hints(self.function, include_extras=True)
        types = {name: getattr(hint, "__metadata__", [hint])[0] for name, hint in hints.items()}
        result = types.pop("return")
        return list(types.values())[1:], None if result is type(None) else result

    def as_c_function(
        self, call: Callable[[Iterator[Any]], Any], report: Callable[[BaseException], int], unknown: int
    ) -> Any:
        """Returns a C function with this prototype, which lives as long as the result does.

        `call` gets the arguments, and a result pointer is checked as it is taken. `report` gives an exception's error
        code; `unknown` is the code if that fails too.
        """
        parameters, result = self.prototype()
        outs = [kind if issubclass(kind, Out) else None for kind in parameters]

        def callback(*args: Any) -> Any:
            # ctypes would print an exception that got past here, and return whatever was in the register.
            try:
                value = call(out(arg) if out else arg for out, arg in zip(outs, args, strict=True))
                return value if result else 0
            except BaseException as error:
                status = unknown
                with suppress(BaseException):
                    status = report(error)
                return 0 if result is ctypes.c_uint64 else status

        c_types = [ctypes.c_uint64 if out else kind for out, kind in zip(outs, parameters, strict=True)]
        return ctypes.CFUNCTYPE(result or ctypes.c_int, *c_types)(callback)


EXPORTS: dict[tuple[Api, str], Export] = {}


def export(*, hip: str = "", cuda: str = "", before_init: bool = False) -> Callable[[Function], Function]:
    """Serves the function under these symbols, separated by spaces. Its first parameter is the `Driver`.

    A function that returns None reports success, unless it raises RefusalError. A struct may be passed by value.
    """

    def register(function: Function) -> Function:
        symbols: dict[Api, str] = {"hip": hip, "cuda": cuda}
        for key in ((api, symbol) for api, names in symbols.items() for symbol in names.split()):
            if key in EXPORTS:
                raise ValueError(f"{key[1]} is simulated twice")
            EXPORTS[key] = Export(function, before_init)
        return function

    return register


class Simulator:
    def __init__(self, api: Api) -> None:
        for family in pkgutil.iter_modules(calls.__path__):
            importlib.import_module(f"{calls.__name__}.{family.name}")
        self.driver = Driver(api, self.address_of)
        self._callbacks: dict[str, Any] = {}

    def address_of(self, symbol: str) -> int | None:
        export = EXPORTS.get((self.driver.api, symbol))
        if export is None or not variants.has_symbol(symbol):
            return None
        if symbol not in self._callbacks:
            self._callbacks.setdefault(symbol, self.callback(symbol, export))
        return ctypes.cast(self._callbacks[symbol], ctypes.c_void_p).value

    def outstanding(self) -> list[str]:
        """Returns what the caller has made and not yet given back, oldest first."""
        with self.driver.lock:
            return [str(resource) for resource in self.driver.resources.values() if resource.owned_by_caller]

    def callback(self, symbol: str, export: Export) -> Any:
        """Returns the function as a C function, which lives as long as the result does."""
        return export.as_c_function(
            lambda args: self._call(export, args), lambda error: self._report(symbol, error), Status.UNKNOWN
        )

    def _call(self, export: Export, args: Iterator[Any]) -> Any:
        driver = self.driver
        if not export.before_init:
            driver.admit()
        with driver.lock:
            return export.function(driver, *args)

    def _report(self, symbol: str, error: BaseException) -> Status:
        """Returns the error's code, and prints its reason to stderr, from where it reaches the check's result."""
        driver = self.driver
        refusal = error if isinstance(error, RefusalError) else driver.scheduler.record_internal_error(error)
        status = refusal.status[driver.api]
        if status != Status.NOT_READY:
            driver.thread.last_error = status
            with suppress(OSError):
                os.write(2, f"simulator: {symbol}: {refusal}\n".encode(errors="replace"))
        return status
