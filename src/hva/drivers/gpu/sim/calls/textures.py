"""Textures of 32-bit words over linear memory. Like an MI300, the usual AMD device has none."""

import ctypes
from dataclasses import dataclass

from hva.drivers.gpu.sim import variants
from hva.drivers.gpu.sim.calls.copies import locate
from hva.drivers.gpu.sim.calls.devices import attribute
from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.library import Address, Out64, export
from hva.drivers.gpu.sim.resources import Resource
from hva.drivers.gpu.sim.status import Status, require
from hva.drivers.gpu.tables.textures import CUDA_RESOURCE_DESC, CUDA_TEXTURE_DESC, hipResourceDesc

CU_RESOURCE_TYPE_LINEAR = hipResourceTypeLinear = 2
CU_AD_FORMAT_UNSIGNED_INT32 = 3
CU_TRSF_READ_AS_INTEGER = 1
hipChannelFormatKindUnsigned = 1

_ALIGNMENT = 512

attribute(lambda driver, device: variants.has("gfx908"), hip=("ImageSupport", 10014))
attribute(1 << 17, cuda=("MAXIMUM_TEXTURE1D_WIDTH", 21))
attribute(_ALIGNMENT, hip=("TextureAlignment", 81), cuda=("TEXTURE_ALIGNMENT", 14))


@dataclass(eq=False, kw_only=True)
class Texture(Resource):
    # The caller and its kernels know a texture by this word's address.
    data: ctypes.c_uint64


@export(hip="hipCreateTextureObject", cuda="cuTexObjectCreate")
def create(driver: Driver, out: Out64, resource: Address, sampler: Address, view: Address) -> None:
    require(resource and sampler and not view, "a description is NULL, or there is a view of linear memory")
    given = (hipResourceDesc if driver.api == "hip" else CUDA_RESOURCE_DESC).from_address(resource)
    linear = given.res.linear
    if driver.api == "hip":
        require(variants.has("gfx908"), "no image units", Status.NOT_SUPPORTED)
        words = (linear.desc.x, linear.desc.y, linear.desc.f) == (32, 0, hipChannelFormatKindUnsigned)
    else:
        flags = CUDA_TEXTURE_DESC.from_address(sampler).flags
        words = (linear.format, linear.numChannels, flags) == (CU_AD_FORMAT_UNSIGNED_INT32, 1, CU_TRSF_READ_AS_INTEGER)
    require(words and given.resType == CU_RESOURCE_TYPE_LINEAR, "only linear words are simulated", Status.NOT_SUPPORTED)
    locate(driver, linear.devPtr or 0, linear.sizeInBytes, "device")
    require(linear.devPtr % _ALIGNMENT == 0, f"{linear.devPtr:#x} is misaligned")
    texture = driver.add(Texture(context=driver.context(), data=ctypes.c_uint64(linear.devPtr)))
    out.set(ctypes.addressof(texture.data))


@export(hip="hipDestroyTextureObject", cuda="cuTexObjectDestroy")
def destroy(driver: Driver, address: Address) -> None:
    textures = {ctypes.addressof(each.data): each for each in driver.resources.values() if isinstance(each, Texture)}
    require(address in textures, f"{address:#x} is no live texture")
    driver.scheduler.finish(driver.scheduler.queued_in(driver.context()))
    driver.remove(textures[address])
