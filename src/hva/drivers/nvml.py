"""Reads each GPU's health and load from NVIDIA's management library. It changes nothing, and needs no privilege."""

import ctypes
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

from msgspec import Struct
from msgspec.structs import replace

from hva.drivers.call_hooks import in_flight
from hva.model.cliques import FabricPlace
from hva.model.inventory import Label
from hva.model.metric import Link
from hva.model.occupancy import GpuLoad, GpuProcess

VERSION_MISMATCH = "LIB_RM_VERSION_MISMATCH"
GPU_IS_LOST = "GPU_IS_LOST"
RESET_REQUIRED = "RESET_REQUIRED"
FABRIC_COMPLETED = 3
# The names of the counters.
ECC_ERRORS = "uncorrected ECC errors"
CORRECTED_ECC_ERRORS = "corrected ECC errors"
LINK_CRC_ERRORS = "NVLink CRC errors"
# Errors that forward error correction could not mend, from NVLink 5 on.
LINK_SYMBOL_ERRORS = "NVLink symbol errors"
LINK_REPLAYS = "NVLink replays"
LINK_RECOVERIES = "NVLink recoveries"
LINK_FAILED_RECOVERIES = "NVLink failed recoveries"
_ALL_LINKS = 0xFFFFFFFF
# A sleeping link saves power, and is not lost.
_LINK_ASLEEP = 2
# A field's number and its scope, which is a link's number.
_Field = tuple[int, int]
# The labels of the GPUs whose counters this process has read, by address. They cost two calls then, and a start later.
KNOWN_LABELS: dict[str, Label] = {}


class NvmlGpu(Struct, frozen=True, kw_only=True):
    """The state of one GPU. A field is None if this GPU or driver doesn't report it."""

    # NVML's name for the error that keeps the GPU from being queried.
    error: str | None = None
    # The number that is printed on the board.
    serial: str | None = None
    vbios: str | None = None
    # An nvmlDeviceGpuRecoveryAction_t: 0 if the driver asks for none.
    recovery_action: int | None = None
    mig_mode: bool | None = None
    ecc_enabled: bool | None = None
    # Since the driver was loaded.
    uncorrected_errors: int | None = None
    uncorrected_sram_errors: int | None = None
    # Lifetime flags. NVIDIA replaces a GPU for either.
    sram_threshold_exceeded: bool | None = None
    unrepairable: bool | None = None
    # The state of row remapping, or before Ampere of page retirement.
    repair_pending: bool | None = None
    repair_failed: bool | None = None
    active_links: int | None = None
    # The links that the GPU has and that aren't active. A link that nothing is wired to may be among them.
    down_links: int | None = None
    # Each counter's sum over all links, since the driver was loaded.
    link_errors: dict[str, int] = {}
    # The bits of nvmlClocksEventReasons.
    clock_events: int | None = None
    fabric_state: int | None = None
    fabric_status: int = 0
    # The healthMask of nvmlGpuFabricInfo.
    fabric_health: int | None = None
    # The cluster's UUID and the clique's number, where NVLink reaches other hosts. Otherwise it is empty.
    fabric_clique: str | None = None

    @property
    def shows_a_fault(self) -> bool:
        """Tells whether the driver still holds an error against the GPU or its memory. Links are not judged."""
        counted = self.uncorrected_errors or self.uncorrected_sram_errors or self.sram_threshold_exceeded
        unrepaired = self.repair_pending or self.repair_failed or self.unrepairable
        return bool(self.error in (GPU_IS_LOST, RESET_REQUIRED) or self.recovery_action or counted or unrepaired)


class Nvml(Struct, frozen=True, kw_only=True):
    # The error with which the library failed to start.
    error: str | None = None
    # The GPUs by PCI address.
    gpus: dict[str, NvmlGpu] = {}


def read_nvml(addresses: Iterable[str]) -> Nvml:
    """Touches only the GPUs at these PCI addresses."""
    with _started() as error:
        return Nvml(error=error) if error else Nvml(gpus={each: _read_gpu(Library(), each) for each in addresses})


def read_nvml_counters(addresses: Iterable[str]) -> dict[str, dict[str, int]]:
    """Reads the error counters by name, in a few calls a GPU, and fills KNOWN_LABELS.

    It is empty if the library doesn't start.
    """
    with _started() as error:
        return {} if error else {address: _read_counters(Library(), address) for address in addresses}


def read_nvml_loads(addresses: Iterable[str]) -> dict[str, GpuLoad]:
    """Returns how much of each GPU is in use, and by whom. It is empty if the library doesn't start."""
    with _started() as error:
        return {} if error else {address: _read_load(Library(), address) for address in addresses}


def read_fabric_places(addresses: Iterable[str]) -> dict[str, FabricPlace]:
    """Returns the places of the GPUs that have joined a fabric. It is empty if the library doesn't start."""
    with _started() as error:
        return {} if error else {each: place for each in addresses if (place := _read_place(Library(), each))}


@contextmanager
def _started() -> Iterator[str | None]:
    """Gives the name of the error, if the library doesn't start."""
    library = Library()
    library.ask("nvmlInit")
    if library.errors:
        yield library.errors[0]
        return
    try:
        yield None
    finally:
        library.ask("nvmlShutdown")


def nvlink_between(source: str, target: str) -> Link | None:
    """Returns the active NVLinks between the GPUs at two PCI addresses, whether direct or through switches."""
    with _started() as error:
        if error:
            return None
        library = Library()
        # Through a switch, the GPU with fewer links sets the rate.
        count = min(_links_towards(library, source, [target]), _links_towards(library, target, [source]))
        return _as_one_link(library, source, count)


def nvlinks_to_all(source: str, targets: Sequence[str]) -> Link | None:
    """Returns the active NVLinks from one GPU to these others together. None unless they lead to each."""
    with _started() as error:
        if error:
            return None
        library = Library()
        if not all(_links_towards(library, source, [target]) for target in targets):
            return None
        return _as_one_link(library, source, _links_towards(library, source, targets))


def _as_one_link(library: "Library", address: str, count: int) -> Link | None:
    rate = count * _link_speed(library, address) if count else 0
    return Link(f"NVLink x{count}", rate) if rate else None


def _links_towards(library: "Library", address: str, others: Sequence[str]) -> int:
    ask, names = library.ask, library.names
    gpu = ask("nvmlDeviceGetHandleByPciBusId", address.encode())

    def leads_there(link: int) -> bool:
        if ask("nvmlDeviceGetNvLinkRemoteDeviceType", gpu, link) == names.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            return True
        end = ask("nvmlDeviceGetNvLinkRemotePciInfo", gpu, link)
        return end is not None and f"{end.domain:04x}:{end.bus:02x}:{end.device:02x}.0" in others

    links = range(0 if gpu is None else names.NVML_NVLINK_MAX_LINKS)
    return sum(leads_there(link) for link in links if ask("nvmlDeviceGetNvLinkState", gpu, link))


def _link_speed(library: "Library", address: str) -> float:
    """Returns the GB/s of one link in one direction; 0 if the driver doesn't say."""
    gpu = library.ask("nvmlDeviceGetHandleByPciBusId", address.encode())
    fields = [library.names.NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON, library.names.NVML_FI_DEV_NVLINK_GET_SPEED]
    answers = library.ask("nvmlDeviceGetFieldValues", gpu, fields) or ()
    return next((each.value.uiVal / 1000 for each in answers if not each.nvmlReturn and each.value.uiVal), 0.0)


class Library:
    """nvidia-ml-py, with its errors as values."""

    def __init__(self) -> None:
        import pynvml

        self.names = pynvml
        self.errors: list[str] = []

    def ask(self, function: str, *arguments: object) -> Any:
        """Makes the call and returns its answer. After an error it returns None, and adds the name to `errors`."""
        try:
            with in_flight(function):
                return getattr(self.names, function)(*arguments)
        except self.names.NVMLError as error:
            self.errors.append(error_name(error.value))
            return None

    def fields(self, gpu: object, wanted: Sequence[_Field]) -> dict[_Field, int]:
        """Reads these fields in one call, and leaves out those that the GPU doesn't have."""
        answers = self.ask("nvmlDeviceGetFieldValues", gpu, wanted) if wanted else None
        short = self.names.NVML_VALUE_TYPE_UNSIGNED_INT
        return {
            field: answer.value.uiVal if answer.valueType == short else answer.value.ullVal
            for field, answer in zip(wanted, answers or (), strict=False)
            if not answer.nvmlReturn
        }


@cache
def error_name(code: int) -> str:
    import pynvml

    named = (name for name, value in vars(pynvml).items() if name.startswith("NVML_ERROR_") and value == code)
    return next(named, f"error {code}").removeprefix("NVML_ERROR_")


def _read_gpu(library: Library, address: str) -> NvmlGpu:
    ask = library.ask
    gpu = ask("nvmlDeviceGetHandleByPciBusId", address.encode())
    if library.errors:
        return NvmlGpu(error=library.errors[0])
    events = clock_events(library, gpu)
    mig, action = ask("nvmlDeviceGetMigMode", gpu), library.names.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
    reading = NvmlGpu(
        serial=ask("nvmlDeviceGetSerial", gpu),
        vbios=ask("nvmlDeviceGetVbiosVersion", gpu),
        recovery_action=library.fields(gpu, [(action, 0)]).get((action, 0)),
        mig_mode=bool(mig[0]) if mig else None,
        clock_events=events,
        link_errors=_link_errors(library, gpu),
        **_read_memory(library, gpu),
        **_read_links(library, gpu),
        **_read_fabric(library, gpu),
    )
    return replace(
        reading, error=next((each for each in (GPU_IS_LOST, RESET_REQUIRED) if each in library.errors), None)
    )


def clock_events(library: Library, gpu: object) -> int | None:
    """Returns the bits of nvmlClocksEventReasons."""
    events = library.ask("nvmlDeviceGetCurrentClocksEventReasons", gpu)
    if events is None:  # Its name before driver 535.
        events = library.ask("nvmlDeviceGetCurrentClocksThrottleReasons", gpu)
    return cast(int | None, events)


def _read_memory(library: Library, gpu: object) -> dict[str, Any]:
    ask, sram = library.ask, library.names.c_nvmlEccSramErrorStatus_v1_t()
    rows = ask("nvmlDeviceGetRemappedRows", gpu)
    pending = rows[2] if rows else ask("nvmlDeviceGetRetiredPagesPendingStatus", gpu)
    # A reset also swaps in a spare memory channel, or a spare group of cores.
    pending = any(ask("nvmlDeviceGetRepairStatus", gpu) or ()) or pending
    unrepairable, mode = ask("nvmlDeviceGetUnrepairableMemoryFlag_v1", gpu), ask("nvmlDeviceGetEccMode", gpu)
    has_sram = ask("nvmlDeviceGetSramEccErrorStatus", gpu, ctypes.byref(sram)) is not None
    return {
        "ecc_enabled": bool(mode[0]) if mode else None,
        "uncorrected_errors": _uncorrected_errors(library, gpu),
        "uncorrected_sram_errors": sram.volatileUncParity + sram.volatileUncSecDed if has_sram else None,
        "sram_threshold_exceeded": bool(sram.bThresholdExceeded) if has_sram else None,
        "repair_pending": None if pending is None else bool(pending),
        "repair_failed": bool(rows[3]) if rows else None,
        "unrepairable": None if unrepairable is None else bool(unrepairable),
    }


def _uncorrected_errors(library: Library, gpu: object) -> int | None:
    kind = library.names.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, library.names.NVML_VOLATILE_ECC
    return cast(int | None, library.ask("nvmlDeviceGetTotalEccErrors", gpu, *kind))


def _read_links(library: Library, gpu: object) -> dict[str, Any]:
    """Counts active and down links. A link that the GPU lacks gives an error, and one that is down is inactive."""
    names, known_errors = library.names, len(library.errors)
    states = [library.ask("nvmlDeviceGetNvLinkState", gpu, link) for link in range(names.NVML_NVLINK_MAX_LINKS)]
    if set(library.errors[known_errors:]) - {"NOT_SUPPORTED", "INVALID_ARGUMENT"}:
        return {}
    inactive = [(names.NVML_FI_DEV_NVLINK_GET_STATE, link) for link, state in enumerate(states) if state == 0]
    asleep = sum(state == _LINK_ASLEEP for state in library.fields(gpu, inactive).values())
    return {"active_links": sum(map(bool, states)) + asleep, "down_links": len(inactive) - asleep}


def _link_errors(library: Library, gpu: object) -> dict[str, int]:
    """Returns the error counts over all links. NVLink 5 sums its own; before that, Hopper has them only by link."""
    names = library.names
    totals = {
        (names.NVML_FI_DEV_NVLINK_COUNT_SYMBOL_ERRORS, _ALL_LINKS): LINK_SYMBOL_ERRORS,
        (names.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_SUCCESSFUL_EVENTS, _ALL_LINKS): LINK_RECOVERIES,
        (names.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS, _ALL_LINKS): LINK_FAILED_RECOVERIES,
        (names.NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL, 0): LINK_CRC_ERRORS,
        (names.NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL, 0): LINK_CRC_ERRORS,
        (names.NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL, 0): LINK_REPLAYS,
        (names.NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL, 0): LINK_RECOVERIES,
    }
    of_a_link = {
        names.NVML_FI_DEV_NVLINK_ERROR_DL_CRC: LINK_CRC_ERRORS,
        names.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY: LINK_REPLAYS,
        names.NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY: LINK_RECOVERIES,
    }
    link_count = names.NVML_FI_DEV_NVLINK_LINK_COUNT, 0
    answers = library.fields(gpu, [link_count, *totals])
    links = range(min(answers.pop(link_count, 0), names.NVML_NVLINK_MAX_LINKS))
    by_link = {(field, link): name for field, name in of_a_link.items() for link in links}
    return _sum_by_name(answers, totals) | _sum_by_name(library.fields(gpu, list(by_link)), by_link)


def _sum_by_name(answers: Mapping[_Field, int], names: Mapping[_Field, str]) -> dict[str, int]:
    sums: dict[str, int] = {}
    for field, count in answers.items():
        sums[names[field]] = sums.get(names[field], 0) + count
    return sums


def _fabric_info(library: Library, gpu: object) -> tuple[Any, bool]:
    """Returns the GPU's nvmlGpuFabricInfo, and whether it has joined the fabric."""
    info = library.names.c_nvmlGpuFabricInfo_v2_t()
    if library.ask("nvmlDeviceGetGpuFabricInfoV", gpu, ctypes.byref(info)) is None:  # Older drivers lack this call.
        info = library.names.c_nvmlGpuFabricInfo_t()
        library.ask("nvmlDeviceGetGpuFabricInfo", gpu, ctypes.byref(info))
    return info, info.state == FABRIC_COMPLETED and not info.status


def _read_place(library: Library, address: str) -> FabricPlace | None:
    gpu = library.ask("nvmlDeviceGetHandleByPciBusId", address.encode())
    info, joined = (None, False) if library.errors else _fabric_info(library, gpu)
    if info is None or not joined:
        return None
    platform = library.names.c_nvmlPlatformInfo_v2_t()
    library.ask("nvmlDeviceGetPlatformInfo", gpu, ctypes.byref(platform))
    # The binding would decode it as UTF-8, which NVML doesn't promise.
    field = type(platform).chassisSerialNumber
    serial = bytes(platform)[field.offset :][: field.size].rstrip(b"\0").decode("ascii", "backslashreplace")
    return FabricPlace(bytes(info.clusterUuid).hex(), info.cliqueId, serial)


def _read_fabric(library: Library, gpu: object) -> dict[str, Any]:
    info, joined = _fabric_info(library, gpu)
    cluster = bytes(info.clusterUuid)
    return {
        "fabric_state": info.state or None,
        "fabric_status": info.status,
        "fabric_health": getattr(info, "healthMask", None) if joined else None,
        "fabric_clique": f"{cluster.hex()}.{info.cliqueId}" if joined and any(cluster) else "",
    }


def _read_counters(library: Library, address: str) -> dict[str, int]:
    gpu = library.ask("nvmlDeviceGetHandleByPciBusId", address.encode())
    if library.errors:
        return {}
    if address not in KNOWN_LABELS:
        serial, vbios = (library.ask(call, gpu) or "" for call in ("nvmlDeviceGetSerial", "nvmlDeviceGetVbiosVersion"))
        KNOWN_LABELS[address] = Label(serial=serial, firmware=vbios)
    return error_counters(library, gpu)


def error_counters(library: Library, gpu: object) -> dict[str, int]:
    errors = _uncorrected_errors(library, gpu)
    return ({} if errors is None else {ECC_ERRORS: errors}) | _link_errors(library, gpu)


def _read_load(library: Library, address: str) -> GpuLoad:
    ask = library.ask
    gpu = ask("nvmlDeviceGetHandleByPciBusId", address.encode())
    if library.errors:
        return GpuLoad()
    rates = ask("nvmlDeviceGetUtilizationRates", gpu)
    # The first version counts what the driver reserves as used.
    memory = ask("nvmlDeviceGetMemoryInfo", gpu, library.names.nvmlMemory_v2)
    lists = [ask(f"nvmlDeviceGet{kind}RunningProcesses_v3", gpu) for kind in ("Compute", "Graphics")]
    processes = {each.pid: GpuProcess(each.pid, each.usedGpuMemory) for listed in lists for each in listed or ()}
    used, sizes = memory.used if memory else None, [each.memory for each in processes.values()]
    node = ask("nvmlDeviceGetNumaNodeId", gpu)
    if node is not None and node >= 0 and lists[0] is not None and None not in sizes:
        # Linux manages the memory of a GPU that is a NUMA node, and keeps pages there that no process holds.
        used = sum(filter(None, sizes))
    return GpuLoad(percent=rates.gpu if rates else None, memory=used, processes=tuple(processes.values()))
