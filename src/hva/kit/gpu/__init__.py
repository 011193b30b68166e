"""The `Gpu` fixture, and the buffers, streams and kernels that it hands out."""

from hva.kit.gpu.buffers import Buffer
from hva.kit.gpu.fixture import Gpu
from hva.kit.gpu.streams import Event, Kernel, Module, Stream, indices

__all__ = ["Buffer", "Event", "Gpu", "Kernel", "Module", "Stream", "indices"]
