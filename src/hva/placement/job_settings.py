"""Reads what the job's NCCL settings choose: numbers, the traffic class, the partition, and NVLink between hosts."""

import re
from collections.abc import Mapping, Sequence

from hva.model.settings import Config

_NUMBER = re.compile(r"\s*([+-]?)(?:0[xX]([0-9a-fA-F]+)|(0[0-7]*)|([0-9]+))", re.ASCII)


def nccl_number(environ: Mapping[str, str], name: str, default: int) -> int:
    """Reads a number as strtoll does: up to the first character that doesn't fit, so `true` is 0 and `010` is 8."""
    text = environ.get(name)
    if not text:
        return default
    match = _NUMBER.match(text[:100])
    if match is None:
        return 0
    sign, hexadecimal, octal, decimal = match.groups()
    number = int(hexadecimal, 16) if hexadecimal else int(octal, 8) if octal else int(decimal)
    return default if number >> 63 else -number if sign == "-" else number


def rdma_is_off(environ: Mapping[str, str]) -> bool:
    """Tells whether the settings ask for TCP in place of verbs."""
    return bool(nccl_number(environ, "NCCL_IB_DISABLE", 0)) or environ.get("NCCL_NET", "").lower() == "socket"


# A partition key's top bit says whether the port is a full member, and is no part of the partition's number.
FULL_MEMBER = 0x8000
PARTITION = 0x7FFF


def traffic_class(config: Config, environ: Mapping[str, str]) -> int:
    return _nccl_field(environ, "NCCL_IB_TC") & 0xFF if config.traffic_class is None else config.traffic_class


def service_level(config: Config, environ: Mapping[str, str]) -> int:
    return _nccl_field(environ, "NCCL_IB_SL") & 0xF if config.service_level is None else config.service_level


def nccl_pkey_index(environ: Mapping[str, str]) -> int:
    return _nccl_field(environ, "NCCL_IB_PKEY")


def index_of_partition(keys: Sequence[int], wanted: int) -> int | None:
    """Finds a partition in a port's table. If the port is both a full and a limited member, returns the full one."""
    indexes = [index for index, key in enumerate(keys) if key & PARTITION and key & PARTITION == wanted & PARTITION]
    return max(indexes, key=lambda index: keys[index], default=None)


def full_indexes(keys: Sequence[int]) -> list[int]:
    return [index for index, key in enumerate(keys) if key & FULL_MEMBER and key & PARTITION]


def _nccl_field(environ: Mapping[str, str], name: str) -> int:
    return max(nccl_number(environ, name, 0), 0)


# Each setting that turns it off, with the value that does.
TURNED_OFF_BY = {"NCCL_MNNVL_ENABLE": 0, "NCCL_CUMEM_ENABLE": 0, "NCCL_P2P_DISABLE": 1}


def why_cliques_are_unused(environ: Mapping[str, str]) -> str | None:
    """Returns the setting that keeps NCCL from using NVLink between hosts, if there is one."""
    off = (f"{name}={value}" for name, value in TURNED_OFF_BY.items() if nccl_number(environ, name, -1) == value)
    return next(off, None)
