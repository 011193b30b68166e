"""The driver's answers about its devices, pointers, versions and entry points."""

import ctypes

from hva.drivers.gpu.hipcuda.context import Context
from hva.drivers.gpu.hipcuda.driver import OUT, Driver
from hva.drivers.gpu.tables import ALWAYS, Function, declarations
from hva.drivers.symbols import DEFAULT_SYMBOLS, lookup
from hva.kit.check import check
from hva.kit.faults import fail, lie
from hva.kit.gpu import Buffer, Gpu
from hva.kit.gpu.buffers import with_guards
from hva.kit.gpu.needs import hip_or_cuda, operation, refusal, runs_on
from hva.kit.meter import Meter
from hva.kit.outcomes import expect_equal
from hva.model.spec import KnownBug
from hva.model.units import KiB

CATEGORY = "gpu/device"

# The attributes that HIP's record of a device repeats.
_PROPERTIES = {
    "warp_size": "warpSize",
    "compute_units": "multiProcessorCount",
    "max_block": "maxThreadsPerBlock",
    "concurrent_managed_access": "concurrentManagedAccess",
}

# Without the vendor's prefix. NCCL and RCCL can't start without the first three, and do without any of the others.
_REQUIRED = ("GetErrorString", "DeviceGet", "DeviceGetAttribute")
_OPTIONAL = (
    *("MemAddressReserve", "MemAddressFree", "MemCreate", "MemRelease", "MemMap", "MemUnmap", "MemSetAccess"),
    *("MemGetAllocationGranularity", "MemGetAllocationPropertiesFromHandle", "MemRetainAllocationHandle"),
    *("MemExportToShareableHandle", "MemImportFromShareableHandle", "MemGetHandleForAddressRange"),
    *("LaunchKernel", "LaunchKernelEx", "MulticastCreate", "MulticastAddDevice", "MulticastBindMem"),
    *("MulticastBindAddr", "MulticastUnbind", "MulticastGetGranularity"),
)


@check(
    "Device_Query_Basics",
    category=CATEGORY,
    catches=[
        *(lie(op).where(hip_or_cuda) for op in ("device_count", "device_current", "device_memory")),
        fail("device_by_pci").where(hip_or_cuda),
        fail("device_properties").where(runs_on("hip", "opencl")),
    ],
)
def devices_keep_their_identity(gpu: Gpu) -> None:
    """Ranks tell each other their GPUs by PCI address, and each must get from there back to the right ordinal."""
    seen, listed = gpu.backend.identity(), gpu.device
    expect_equal((seen.name, seen.bdf, seen.uuid), (listed.name, listed.bdf, listed.uuid), "this process's GPU")
    assert seen.name, "the device has no name"
    assert seen.memory > 0, "the device reports no memory"
    if gpu.api != "opencl":
        expect_equal(gpu.context.get("device_count", OUT), len(gpu.runtime.devices), "the number of devices")
        _expect_current_device_to_stick(gpu)
        _expect_addresses_to_lead_back(gpu)
    gpu.trial.note(f"{seen.name}, one of {len(gpu.runtime.devices)}")


def _expect_current_device_to_stick(gpu: Gpu) -> None:
    """Reads the current device back. HIP tries every device; CUDA would need a context on each, so it tries ours."""
    context = gpu.context
    expect_equal(context.get("device_current", OUT), context.driver.device(gpu.ordinal), "the current device")
    if gpu.api == "hip":
        gpu.trial.defer(context.activate)
        for ordinal in range(len(gpu.runtime.devices)):
            context.call("device_set", ordinal)
            expect_equal(context.get("device_current", OUT), ordinal, "the current device")


def _expect_addresses_to_lead_back(gpu: Gpu) -> None:
    """Looks each GPU up by its PCI address. Partitions may share an address, which then leads to any of them."""
    driver = gpu.context.driver
    addresses = {driver.device(ordinal): device.bdf for ordinal, device in enumerate(gpu.runtime.devices)}
    for address in addresses.values():
        assert address, "a device has no PCI address"
        found = driver.get("device_by_pci", OUT, address.encode())
        expect_equal(addresses.get(found), address, f"the address of the device found at {address}")


@check(
    "Device_Attr_Probe",
    category=CATEGORY,
    catches=[lie("device_attribute"), lie("device_properties").where(runs_on("hip"))],
)
def attributes_are_possible_and_agree(gpu: Gpu) -> None:
    """Collective kernels take their channel count and thread layout from these numbers."""
    limits = gpu.backend.limits()
    assert min(limits.compute_units, limits.max_block, limits.shared_per_block) > 0, f"impossible {limits}"
    expect_equal(limits, gpu.limits, "the second answer")
    if gpu.api != "opencl":
        _expect_vendor_attributes(gpu.context)
        assert (gpu.device.arch or "").startswith(("gfx", "sm_")), f"the architecture is {gpu.device.arch!r}"
    gpu.trial.note(f"{gpu.device.arch or gpu.device.name}, {limits.compute_units} compute units")


def _expect_vendor_attributes(context: Context) -> None:
    assert (warp := context.attribute("warp_size")) in (32, 64), f"a warp has {warp} threads"
    assert (flag := context.attribute("concurrent_managed_access")) in (0, 1), f"concurrent managed access is {flag}"
    if context.driver.knows("host_numa_id"):
        assert (node := context.attribute("host_numa_id")) >= -1, f"the nearest NUMA node is {node}"
    if context.api == "hip":
        properties = context.get("device_properties", OUT, context.ordinal)
        for attribute, field in _PROPERTIES.items():
            expect_equal(getattr(properties, field), context.attribute(attribute), f"the property {field}")


@check(
    "PointerGetAttributes_DeviceVsHost",
    category=CATEGORY,
    needs=[hip_or_cuda],
    catches=[lie("pointer_attribute"), lie("address_range")],
    known_bugs=[KnownBug("ROCM-2696", "hipMemGetAddressRange")],
)
def pointers_are_classified(gpu: Gpu) -> None:
    """Before it registers a user's buffer, a collective library asks what memory it is and where it starts."""
    context, size = gpu.context, gpu.size(4 * KiB)
    device, host = gpu.alloc(size), gpu.pinned(size)
    expect_equal(
        _type_and_owner(context, device), (context.driver["device_memory"], gpu.ordinal), f"{device}'s type and GPU"
    )
    expect_equal(_type_and_owner(context, host)[0], context.driver["host_memory"], f"{host}'s type")
    base, extent = context.get("address_range", OUT, OUT, device.address)
    expect_equal(hex(base), hex(device.base), "the start of the allocation")
    assert extent >= with_guards(size), f"an allocation of {with_guards(size)} bytes is reported as {extent}"
    # No vendor promises an answer to a query for neither result, but the driver must survive it.
    refusal(gpu, "address_range", None, None, device.address, among=("invalid_value",))


def _type_and_owner(context: Context, buffer: Buffer) -> tuple[int, int]:
    if context.api == "hip":
        attributes = context.get("pointer_attribute", OUT, buffer.address)
        return attributes.type, attributes.device
    kind, owner = ctypes.c_int(), ctypes.c_int()
    for key, result in (("pointer_memory_type", kind), ("pointer_device", owner)):
        context.call("pointer_attribute", ctypes.pointer(result), context.driver[key], buffer.address)
    return kind.value, owner.value


@check(
    "DriverEntryPoint_Resolve",
    category="gpu/device",
    needs=[hip_or_cuda, operation("proc_address")],
    catches=[lie("proc_address"), fail("proc_address")],
)
def entry_points_resolve_or_are_properly_absent(gpu: Gpu, meter: Meter) -> None:
    """Collective libraries look the driver's functions up by name, and turn off the features that they don't find."""
    driver = gpu.context.driver
    required = {name: _resolve(driver, name) for name in _REQUIRED}
    for _ in meter.rounds("driver.proc_address_resolve", "proc_address"):
        required["DeviceGet"] = _resolve(driver, "DeviceGet")
    assert all(required.values()), f"not found: {', '.join(name for name in required if not required[name])}"
    device = driver.get("device_get", OUT, gpu.ordinal, at=required["DeviceGet"])
    units = driver.get("device_attribute", OUT, driver["compute_units"], device, at=required["DeviceGetAttribute"])
    expect_equal(units, gpu.limits.compute_units, "the number of compute units, by the resolved functions")
    assert not _resolve(driver, "NoSuchFunction"), "a name that no driver has was resolved"
    found = [name for name in _OPTIONAL if _resolve(driver, name)]
    gpu.trial.note(f"{len(found)} of {len(_OPTIONAL)} optional functions")


def _resolve(driver: Driver, name: str) -> int | None:
    """Returns the function's address, or None if it is absent. CUDA reports that with success, HIP with an error."""
    major, minor = driver.version
    symbol, version = (
        (f"hip{name}", 100 * major + minor) if driver.vendor == "hip" else (f"cu{name}", 1000 * major + 10 * minor)
    )
    address, status = ctypes.c_void_p(), ctypes.c_int(driver["proc_found"])
    code = driver.table.attempt(
        "proc_address", symbol.encode(), ctypes.pointer(address), version, 0, ctypes.pointer(status)
    )
    if code not in (0, driver["invalid_value"], driver["not_found"]):
        raise driver.table.error("proc_address", code)
    found = code == 0 and status.value == driver["proc_found"]
    assert found == bool(address), f"{symbol} gave address {address.value}, status {status.value} and result {code}"
    return address.value


@check(
    "Symbol_Version_Detection",
    category="gpu/hostmem",
    needs=[hip_or_cuda],
    catches=[lie("driver_version"), fail("driver_version")],
)
def version_and_symbols_belong_together(gpu: Gpu) -> None:
    """Collective libraries choose their code paths by version, and then call what that version promises."""
    driver = gpu.context.driver
    reported = driver.decode_version(driver.get("driver_version", OUT))
    expect_equal(reported[0], driver.version[0], "the driver's major version")
    promised = [each for each in declarations(driver.vendor) if isinstance(each, Function) and each.since == ALWAYS]
    missing = [each.symbol for each in promised if each.until is None and not driver.table.has(each.op)]
    assert not missing, f"the library lacks what every supported version has: {', '.join(missing)}"
    present = [name for name, found in lookup(DEFAULT_SYMBOLS, gpu.runtime).items() if found]
    gpu.trial.note(
        f"{gpu.api.upper()} {'.'.join(map(str, driver.release))}; has {', '.join(present) or 'no optional symbol'}"
    )
