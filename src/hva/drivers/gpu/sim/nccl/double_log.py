"""The test double's error codes, and its log in the form of NCCL's."""

import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from enum import IntEnum

_LEVELS = ("VERSION", "WARN", "INFO", "ABORT", "TRACE")


class Code(IntEnum):
    """ncclResult_t."""

    SUCCESS = 0
    UNHANDLED_CUDA_ERROR = 1
    SYSTEM_ERROR = 2
    INTERNAL_ERROR = 3
    INVALID_ARGUMENT = 4
    INVALID_USAGE = 5
    REMOTE_ERROR = 6
    IN_PROGRESS = 7


class DoubleError(Exception):
    """An error code that ends a call, or queued work."""

    def __init__(self, code: Code, why: str) -> None:
        super().__init__(why)
        self.code = code


def expect(condition: object, why: str, code: Code = Code.INVALID_ARGUMENT) -> None:
    if not condition:
        raise DoubleError(code, why)


class Log:
    """Writes what NCCL_DEBUG asks for to NCCL_DEBUG_FILE, or else to stdout."""

    def __init__(self, host: str, environment: Mapping[str, str]) -> None:
        self._host = host
        level = environment.get("NCCL_DEBUG", "").upper()
        self._levels = _LEVELS[: _LEVELS.index(level) + 1] if level in _LEVELS else ()
        self._descriptor = 1
        # The device that a line names.
        self.ordinal = 0
        self.last_warning = ""
        if "WARN" in self._levels and (path := environment.get("NCCL_DEBUG_FILE")):
            fields = {"%h": host, "%p": str(os.getpid()), "%%": "%"}
            path = re.sub("%[hp%]", lambda match: fields[match[0]], path)
            with suppress(OSError):
                self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)

    def version(self, text: str) -> None:
        if "INFO" in self._levels:
            self.info(text)
        else:
            self._write("VERSION", text)

    def info(self, text: str) -> None:
        self._write("INFO", f"{self._origin()} NCCL INFO {text}")

    def warn(self, text: str) -> None:
        self.last_warning = text
        self._write("WARN", f"\n[{time.strftime('%F %T')}] {self._origin()} double.cc:1 NCCL WARN {text}")

    def _origin(self) -> str:
        return f"{self._host}:{os.getpid()}:{threading.get_native_id()} [{self.ordinal}]"

    def _write(self, level: str, line: str) -> None:
        if level in self._levels:
            with suppress(OSError):
                os.write(self._descriptor, f"{line}\n".encode(errors="replace"))
