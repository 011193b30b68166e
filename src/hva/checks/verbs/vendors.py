"""The calls that NCCL and NVSHMEM make on NVIDIA's NICs (mlx5dv), and RCCL on AMD's (ionic)."""

from hva.drivers.verbs import structs
from hva.drivers.verbs.constants import IBV_QP_INIT_ATTR_PD
from hva.drivers.verbs.tables import IONIC, MLX5
from hva.kit.check import check
from hva.kit.faults import drop, fail, flip_bit
from hva.kit.needs import Need
from hva.kit.patterns import Pattern
from hva.kit.verbs import Domain, Nic, Shape, send
from hva.kit.verbs.domain import join_locally, write_locally
from hva.kit.verbs.needs import (
    DATA_DIRECT,
    DATA_DIRECT_PATH,
    MLX5_NIC,
    PENSANDO,
    SRQS,
    data_direct_path,
    made_by,
    symbol,
)
from hva.machine.files import Root
from hva.model.units import KiB

POST = "post_send"
_UDMA_LOW, _UDMA_HIGH = 1, 2
# RCCL passes ionic's options in bits 16 to 18 of `sq_sig_all`.
_IONIC_FEATURES = 0b111 << 16


IONIC_NIC = made_by(PENSANDO, "an ionic NIC")


def _ionic(op: str) -> list[Need]:
    return [symbol(IONIC, op, IONIC_NIC)]


@check("vat_ionic_sq_sig_all", category="verbs/recovery", needs=[IONIC_NIC], catches=[drop(POST, nth=3)])
def queue_pair_with_feature_bits_carries_data(nic: Nic) -> None:
    """RCCL makes every data queue pair on these NICs with the feature bits set."""
    near, _ = nic.loopback(Shape(sq_sig_all=_IONIC_FEATURES))
    for tag in range(3):
        write_locally(nic, near, nic.region(4 * KiB), tag)


@check(
    "vat_ionic_udma_mask",
    category="verbs/recovery",
    needs=_ionic("ionic_dv_pd_set_udma_mask"),
    catches=[fail("ionic_dv_pd_set_udma_mask"), flip_bit(POST, nth=2)],
)
def each_dma_pipeline_carries_data(nic: Nic) -> None:
    """RCCL spreads its channels over the NIC's two pipelines, so both must work."""
    for mask in (_UDMA_HIGH, _UDMA_LOW):
        IONIC.call("ionic_dv_pd_set_udma_mask", nic.pd, mask)
        write_locally(nic, nic.loopback()[0], nic.region(16 * KiB), tag=mask)


@check(
    "vat_ionic_gda_enable",
    category="verbs/recovery",
    needs=_ionic("ionic_dv_qp_set_gda"),
    catches=[fail("ionic_dv_qp_set_gda"), drop(POST)],
)
def queue_pair_with_gda_receives_takes_writes(nic: Nic) -> None:
    """RCCL leaves the receive queue's doorbell to the GPU. Writes need no receive, and must go on arriving."""
    near, far = nic.qp(), nic.qp()
    IONIC.call("ionic_dv_qp_set_gda", far.handle, False, True)
    join_locally(near, far)
    write_locally(nic, near, nic.region(16 * KiB))


@check(
    category="verbs/datapath",
    needs=_ionic("ionic_dv_pd_set_sqcmb"),
    catches=[fail("ionic_dv_pd_set_sqcmb"), flip_bit(POST, nth=3)],
)
def ionic_send_queue_works_in_each_placement(nic: Nic) -> None:
    """The send queue lies in host memory or in the NIC's own, with or without express doorbells."""
    for tag, (in_controller, express) in enumerate(((False, False), (True, False), (True, True))):
        IONIC.call("ionic_dv_pd_set_sqcmb", nic.pd, in_controller, express, False)
        write_locally(nic, nic.loopback()[0], nic.region(4 * KiB), tag)


@check(
    category="verbs/connection",
    needs=[MLX5_NIC],
    catches=[drop("mlx5dv_is_supported"), fail("mlx5dv_query_device"), fail("mlx5dv_create_qp"), flip_bit(POST)],
)
def mlx5dv_queue_pair_carries_data(nic: Nic) -> None:
    """NCCL asks the NIC what it can do, and makes its queue pairs through the vendor's call to use it."""

    def create(pd: int, init: structs.QpInitAttr) -> int:
        usual = {name: getattr(init, name) for name, *_ in init._fields_}
        extended = structs.QpInitAttrEx(**usual, comp_mask=IBV_QP_INIT_ATTR_PD, pd=pd)
        return int(MLX5.call("mlx5dv_create_qp", nic.port.context, extended, structs.Mlx5QpInitAttr()))

    assert MLX5.call("mlx5dv_is_supported", nic.port.opened.device), "libmlx5 no longer supports the device"
    MLX5.call("mlx5dv_query_device", nic.port.context, structs.Mlx5Context())
    write_locally(nic, nic.loopback(Shape(create=create))[0], nic.region(64 * KiB))


@check(
    category="verbs/foundation",
    needs=[MLX5_NIC, SRQS],
    catches=[fail("alloc_parent_domain"), fail("dealloc_pd"), flip_bit(POST)],
)
def mlx5_parent_domain_reaches_the_regions_under_it(nic: Nic) -> None:
    """NVSHMEM's IBGDA makes its shared receive queue in a parent domain, and registers memory in the plain one."""
    source, target = nic.region(4 * KiB, Pattern(1)), nic.region(4 * KiB)
    parent = Domain(nic.port, over=nic)
    near, far = parent.loopback(Shape(srq=parent.srq(depth=16)))
    arrival = far.receive(target)
    near.run(send(source))
    arrival.wait()
    target.expect(Pattern(1))


@check(category="verbs/foundation", needs=[DATA_DIRECT], catches=[fail(DATA_DIRECT_PATH), drop(DATA_DIRECT_PATH)])
def mlx5dv_data_direct_device_exists(nic: Nic) -> None:
    """NCCL places such a NIC beside the GPU by its second PCI function, whose path the driver gives."""
    path = data_direct_path(nic)
    assert path and Root().exists(f"/sys{path}"), f"the Data Direct path {path!r} is not under /sys"  # noqa: PT018
    nic.trial.note(path)
