"""A `--checks` file that gives Soft-RoCE the registration of a dma-buf, which it lacks.

The simulator's dma-buf is a memfd. This maps the descriptor at the offset given, and registers that mapping under the
caller's IOVA with the real library. So a wrong descriptor, offset or IOVA shows, and the data moves through the real
stack. It tests hva's side of the call, and says nothing of a NIC's or a GPU's driver.
"""

import ctypes
import errno
import mmap
import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))

from hva.drivers.linux import memory_file
from hva.drivers.verbs.constants import MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT
from hva.drivers.verbs.tables import MLX5, VERBS
from hva.kit.check import check
from hva.kit.faults import drop
from hva.kit.gpu.buffers import address_of
from hva.kit.patterns import Pattern
from hva.kit.verbs import Nic, write
from support.stand_in import stand_in

# By region. Like a dma-buf's attachment, a mapping keeps the memory after its descriptor is closed.
mappings = {}


def reg_dmabuf_mr(pd, offset, size, iova, fd, access):
    try:
        if offset + size > os.fstat(fd).st_size or (offset - iova) % mmap.PAGESIZE:
            return refuse(errno.EINVAL)
        mapping = mmap.mmap(fd, 0)
    except OSError as error:
        return refuse(error.errno)
    handle = real("reg_mr_iova2")(pd, address_of(mapping) + offset, size, iova, access)
    mappings[handle] = mapping
    return handle


def dereg_mr(handle):
    code = real("dereg_mr")(handle)
    mappings.pop(handle, None)
    return code


def mlx5dv_reg_dmabuf_mr(*arguments):
    *usual, flags = arguments
    return reg_dmabuf_mr(*usual) if flags == MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT else refuse(errno.EINVAL)


def refuse(number):
    """The caller returns this NULL."""
    ctypes.set_errno(number)


real = stand_in(VERBS, {"reg_dmabuf_mr": reg_dmabuf_mr, "dereg_mr": dereg_mr})
stand_in(MLX5, {"mlx5dv_reg_dmabuf_mr": mlx5dv_reg_dmabuf_mr})


@check(category="verbs/hip_mixed", catches=[drop("post_send")])
def dmabuf_registration_is_a_stand_in(nic: Nic) -> None:
    """Marks the report, and shows that a write through the stand-in lands in the file at the offset given."""
    file, offset, iova = memory_file("dma-buf"), mmap.PAGESIZE + 8, (1 << 40) + 8
    nic.trial.defer(lambda: os.close(file))
    os.ftruncate(file, 3 * mmap.PAGESIZE)
    source = nic.region(mmap.PAGESIZE, Pattern(1))
    nic.loopback()[0].run(write(source, nic.register_dmabuf(file, offset, source.size, iova).remote))
    assert os.pread(file, source.size, offset) == source.read(), "the file doesn't hold what was written"
    nic.trial.note("simulated: the descriptor is mapped at the verbs table")
