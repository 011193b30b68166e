"""Start-up, versions, errors and entry points, and what a device says of itself."""

import ctypes
from collections.abc import Callable
from functools import cache

from hva.drivers.gpu.sim import variants
from hva.drivers.gpu.sim.devices import MAX_BLOCK, Device
from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.library import Address, Int, Optional32, Out32, Out64, Size, Text, Unsigned, export, write_text
from hva.drivers.gpu.sim.status import Api, RefusalError, Status, require, require_flags
from hva.drivers.gpu.tables.devices import hipDeviceProp_t

CU_GET_PROC_ADDRESS_SUCCESS = HIP_GET_PROC_ADDRESS_SUCCESS = 0
CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND = HIP_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND = 1

Answer = int | Callable[[Driver, Device], int]

# The header's name for each attribute and its value, by vendor and number.
ATTRIBUTES: dict[tuple[Api, int], tuple[str, Answer]] = {}
# The register that a flush of the host data path writes to. The simulator has no such cache.
HDP_REGISTER = ctypes.c_uint32()


@export(hip="hipInit", cuda="cuInit", before_init=True)
def init(driver: Driver, flags: Unsigned) -> None:
    require_flags(flags, 0)
    driver.initialize()


@export(hip="hipDriverGetVersion hipRuntimeGetVersion", cuda="cuDriverGetVersion", before_init=True)
def version(driver: Driver, out: Out32) -> None:
    out.set(driver.model.version)


@cache
def error_names(api: Api) -> dict[int, "ctypes.Array[ctypes.c_char]"]:
    return {status: ctypes.create_string_buffer(name.encode()) for status in Status if (name := status.spelling(api))}


@export(hip="hipGetErrorName hipGetErrorString", before_init=True)
def hip_error_name(driver: Driver, code: Int) -> Address:
    names = error_names("hip")
    return ctypes.addressof(names.get(code, names[Status.UNKNOWN]))


@export(cuda="cuGetErrorName cuGetErrorString", before_init=True)
def cuda_error_name(driver: Driver, code: Int, out: Out64) -> None:
    name = error_names("cuda").get(code)
    out.set(ctypes.addressof(name) if name else 0)
    require(name, f"there is no error {code}")


@export(hip="hipGetLastError", before_init=True)
def last_error(driver: Driver) -> Int:
    error, driver.thread.last_error = driver.thread.last_error, Status.SUCCESS
    return error


@export(hip="hipGetProcAddress", cuda="cuGetProcAddress_v2", before_init=True)
def proc_address(driver: Driver, name: Text, out: Out64, version: Int, flags: Size, found: Optional32) -> None:
    """Resolves a name to its newest symbol. For an unknown one HIP fails, and CUDA succeeds with NULL."""
    require(name, "no name")
    require_flags(flags, 3)
    require(driver.api == "hip" or version <= driver.model.version, f"version {version} is newer than the driver")
    symbols = [f"{(name or b'').decode(errors='replace')}{suffix}" for suffix in ("R0600", "_v3", "_v2", "")]
    address = next(filter(None, map(driver.address_of, symbols)), 0)
    out.set(address)
    found.set(CU_GET_PROC_ADDRESS_SUCCESS if address else CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND)
    require(address or driver.api == "cuda", f"there is no {symbols[-1]}")


def attribute(answer: Answer, *, hip: tuple[str, int] | None = None, cuda: tuple[str, int] | None = None) -> None:
    """Declares a device attribute, by the end of its name and its number. A family declares its own."""
    if hip:
        ATTRIBUTES["hip", hip[1]] = f"hipDeviceAttribute{hip[0]}", answer
    if cuda:
        ATTRIBUTES["cuda", cuda[1]] = f"CU_DEVICE_ATTRIBUTE_{cuda[0]}", answer


def of_model(field: str) -> Answer:
    return lambda driver, _: int(getattr(driver.model, field))


attribute(MAX_BLOCK, hip=("MaxThreadsPerBlock", 56), cuda=("MAX_THREADS_PER_BLOCK", 1))
attribute(2 * MAX_BLOCK, hip=("MaxThreadsPerMultiProcessor", 57), cuda=("MAX_THREADS_PER_MULTIPROCESSOR", 39))
attribute(of_model("warp"), hip=("WarpSize", 87), cuda=("WARP_SIZE", 10))
attribute(of_model("compute_units"), hip=("MultiprocessorCount", 63), cuda=("MULTIPROCESSOR_COUNT", 16))
attribute(of_model("shared_per_block"), hip=("MaxSharedMemoryPerBlock", 74), cuda=("MAX_SHARED_MEMORY_PER_BLOCK", 8))
attribute(of_model("shared_opt_in"), hip=("SharedMemPerBlockOptin", 75), cuda=("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", 97))
attribute(of_model("major"), hip=("ComputeCapabilityMajor", 23), cuda=("COMPUTE_CAPABILITY_MAJOR", 75))
attribute(of_model("minor"), hip=("ComputeCapabilityMinor", 61), cuda=("COMPUTE_CAPABILITY_MINOR", 76))
attribute(lambda _, device: device.pci_bus, hip=("PciBusId", 67), cuda=("PCI_BUS_ID", 33))
attribute(0, hip=("PciDeviceId", 68), cuda=("PCI_DEVICE_ID", 34))
attribute(Device.pci_domain, cuda=("PCI_DOMAIN_ID", 50))
attribute(0, hip=("ComputeMode", 6))
attribute(0, hip=("Integrated", 16), cuda=("INTEGRATED", 18))
attribute(1, hip=("ConcurrentKernels", 8), cuda=("CONCURRENT_KERNELS", 31))
attribute(lambda _, device: device.index % 2 if variants.has("numa-node-empty") else -1, cuda=("HOST_NUMA_ID", 134))
attribute(1, hip=("IsLargeBar", 10011))
attribute(ctypes.addressof(HDP_REGISTER), hip=("HdpMemFlushCntl", 10005))


@export(hip="hipDeviceGetAttribute", cuda="cuDeviceGetAttribute")
def get_attribute(driver: Driver, out: Out32, number: Int, ordinal: Int) -> None:
    device = driver.device(ordinal)
    require((driver.api, number) in ATTRIBUTES, f"attribute {number} is unknown")
    name, answer = ATTRIBUTES[driver.api, number]
    # HIP stores a register's whole address where the caller has promised only an int.
    (Out64(out.address) if name.endswith("FlushCntl") else out).set(
        answer(driver, device) if callable(answer) else answer
    )


@export(hip="hipGetDeviceCount", cuda="cuDeviceGetCount")
def count(driver: Driver, out: Out32) -> None:
    out.set(len(driver.devices))


@export(hip="hipDeviceGet", cuda="cuDeviceGet")
def get(driver: Driver, out: Out32, ordinal: Int) -> None:
    driver.device(ordinal)
    out.set(ordinal)


@export(hip="hipDeviceGetName", cuda="cuDeviceGetName")
def name(driver: Driver, text: Address, capacity: Int, ordinal: Int) -> None:
    driver.device(ordinal)
    write_text(text, capacity, driver.model.name)


@export(hip="hipDeviceTotalMem", cuda="cuDeviceTotalMem_v2")
def total_memory(driver: Driver, out: Out64, ordinal: Int) -> None:
    driver.device(ordinal)
    out.set(driver.model.memory)


@export(hip="hipDeviceGetUuid", cuda="cuDeviceGetUuid cuDeviceGetUuid_v2")
def uuid(driver: Driver, out: Out64, ordinal: Int) -> None:
    ctypes.memmove(out.address, driver.device(ordinal).uuid, 16)


@export(hip="hipDeviceGetPCIBusId", cuda="cuDeviceGetPCIBusId")
def pci_address(driver: Driver, text: Address, capacity: Int, ordinal: Int) -> None:
    address = driver.device(ordinal).pci_address
    write_text(text, capacity, address)
    require(capacity > len(address), "no room for the whole address")


@export(hip="hipDeviceGetByPCIBusId", cuda="cuDeviceGetByPCIBusId")
def by_pci_address(driver: Driver, out: Out32, text: Text) -> None:
    addresses = [device.pci_address.lower().encode() for device in driver.devices]
    if not text or text.lower() not in addresses:
        raise RefusalError(Status.INVALID_DEVICE, f"no device is at {text!r}", hip=Status.INVALID_VALUE)
    out.set(addresses.index(text.lower()))


@export(hip="hipGetDevicePropertiesR0600")
def properties(driver: Driver, out: Out64, ordinal: Int) -> None:
    device, model = driver.device(ordinal), driver.model
    record = hipDeviceProp_t(
        name=model.name.encode(),
        gcnArchName=f"{variants.amd_arch()}:sramecc+:xnack-".encode(),
        totalGlobalMem=model.memory,
        sharedMemPerBlock=model.shared_per_block,
        sharedMemPerBlockOptin=model.shared_opt_in,
        warpSize=model.warp,
        maxThreadsPerBlock=MAX_BLOCK,
        maxThreadsPerMultiProcessor=2 * MAX_BLOCK,
        multiProcessorCount=model.compute_units,
        major=model.major,
        minor=model.minor,
        pciDomainID=device.pci_domain,
        pciBusID=device.pci_bus,
        concurrentKernels=1,
        canMapHostMemory=1,
        hostRegisterSupported=1,
        unifiedAddressing=1,
        managedMemory=1,
        concurrentManagedAccess=1,
    )
    record.uuid.bytes[:] = device.uuid
    ctypes.memmove(out.address, bytes(record), ctypes.sizeof(record))
