"""Modules and linked code, their kernels and variables, and the plain launch.

Linked kernels and variables are known by a symbol that belongs to no device. Code from HIP's compiler registers them
at start-up, through calls that no header declares. CUDA's runtime loads them as a library, whose kernels are the
driver's counterpart of a host symbol.
"""

from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p

from hva.drivers.gpu.tables._declare import Versions, constant, function
from hva.drivers.table import Infallible

# The binary, the symbol, and its name on the host and on the device.
_NAMED = [c_void_p, c_void_p, c_char_p, c_char_p]
_OPTIONS = [c_void_p, c_void_p, c_uint]
_SYMBOL_COPY = [c_void_p, c_void_p, c_size_t, c_size_t, c_int]
_LIBRARIES: Versions = {"hip": (7, 1)}


DECLARATIONS = [
    # Modules, their kernels and globals, and the plain launch.
    function("module_load", [POINTER(c_void_p), c_void_p], hip="hipModuleLoadData", cuda="cuModuleLoadData"),
    function("module_load.file", [POINTER(c_void_p), c_char_p], hip="hipModuleLoad", cuda="cuModuleLoad"),
    function("module_unload", [c_void_p], hip="hipModuleUnload", cuda="cuModuleUnload"),
    function(
        "module_function",
        [POINTER(c_void_p), c_void_p, c_char_p],
        hip="hipModuleGetFunction",
        cuda="cuModuleGetFunction",
    ),
    function(
        "module_global",
        [POINTER(c_void_p), POINTER(c_size_t), c_void_p, c_char_p],
        hip="hipModuleGetGlobal",
        cuda="cuModuleGetGlobal_v2",
    ),
    # The kernel, three sizes each of grid and block, shared memory, the stream, the arguments, and `extra`.
    function(
        "launch",
        [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)],
        hip="hipModuleLaunchKernel",
        cuda="cuLaunchKernel",
    ),
    function(
        "function_attribute", [POINTER(c_int), c_int, c_void_p], hip="hipFuncGetAttribute", cuda="cuFuncGetAttribute"
    ),
    function("function_set_attribute", [c_void_p, c_int, c_int], hip="hipFuncSetAttribute", cuda="cuFuncSetAttribute"),
    constant(
        "get_max_dynamic_shared",
        hip=("HIP_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES", 8),
        cuda=("CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES", 8),
    ),
    constant(
        "set_max_dynamic_shared",
        hip=("hipFuncAttributeMaxDynamicSharedMemorySize", 8),
        cuda=("CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES", 8),
    ),
    # The register calls report no error. What they got wrong shows when the symbol is used.
    function("register_binary", [c_void_p], hip="__hipRegisterFatBinary", returns=Infallible(c_void_p)),
    function("register_kernel", [*_NAMED, c_uint, *[c_void_p] * 5], hip="__hipRegisterFunction", returns=Infallible()),
    function(
        "register_variable", [*_NAMED, c_int, c_size_t, c_int, c_int], hip="__hipRegisterVar", returns=Infallible()
    ),
    function("library_load", [POINTER(c_void_p), c_void_p, *_OPTIONS, *_OPTIONS], cuda="cuLibraryLoadData"),
    function(
        "library_load.file",
        [POINTER(c_void_p), c_char_p, *_OPTIONS, *_OPTIONS],
        hip="hipLibraryLoadFromFile",
        cuda="cuLibraryLoadFromFile",
        since=_LIBRARIES,
    ),
    function("library_unload", [c_void_p], hip="hipLibraryUnload", cuda="cuLibraryUnload", since=_LIBRARIES),
    function(
        "library_kernel",
        [POINTER(c_void_p), c_void_p, c_char_p],
        hip="hipLibraryGetKernel",
        cuda="cuLibraryGetKernel",
        since=_LIBRARIES,
    ),
    function(
        "symbol_function",
        [POINTER(c_void_p), c_void_p],
        hip="hipGetFuncBySymbol",
        cuda="cuKernelGetFunction",
        since={"hip": (6, 2)},
    ),
    function("symbol_address", [POINTER(c_void_p), POINTER(c_size_t), c_void_p, c_char_p], cuda="cuLibraryGetGlobal"),
    function("symbol_address", [POINTER(c_void_p), c_void_p], hip="hipGetSymbolAddress"),
    function("memcpy.to_symbol", _SYMBOL_COPY, hip="hipMemcpyToSymbol"),
    function("memcpy.from_symbol", _SYMBOL_COPY, hip="hipMemcpyFromSymbol"),
]
