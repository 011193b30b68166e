"""Arithmetic that is wrong without any error. The checks import numpy only when they run."""

from hva.drivers.errors import DriverError
from hva.kit.check import check
from hva.kit.faults import drop, flip_bit
from hva.kit.gpu import Gpu
from hva.kit.gpu.fixture import gpu_name
from hva.kit.gpu.needs import kernels
from hva.kit.needs import lacks_hardware, need
from hva.kit.outcomes import Mismatch
from hva.model.spec import Unmet

CATEGORY = "gpu/numerics"
REPEATS = 8


@need("gpu.fp64")
def _fp64(gpu: Gpu) -> Unmet | None:
    return None if gpu.limits.fp64 else lacks_hardware("the device has no fp64")


@need("gpu.twins")
def _two_of_a_model(gpu: Gpu) -> Unmet | None:
    return None if _models(gpu) else lacks_hardware("no two usable GPUs are of the same model")


def reductions_are_exact(gpu: Gpu, number: str) -> None:
    """An all-reduce spreads one compute unit's wrong sum, product, minimum or maximum to every rank, with no error."""
    from hva.kit.gpu.numerics import reductions, verify_everywhere

    verify_everywhere(gpu, reductions(gpu, number))


for _number in ("int32", "uint32", "int64", "uint64", "fp16", "bf16", "fp32", "fp64"):
    check(
        f"{_number}_reductions_are_exact",
        category=CATEGORY,
        scope="gpu",
        needs=[kernels, _fp64] if _number == "fp64" else [kernels],
        catches=[drop("launch"), flip_bit("launch")],
        given={"number": _number},
    )(reductions_are_exact)


@check(category=CATEGORY, scope="gpu", needs=[kernels], catches=[drop("launch"), flip_bit("launch")])
def matrix_product_is_right(gpu: Gpu) -> None:
    """The gradients that collectives carry come from fused multiply-adds on operands in shared memory."""
    from hva.kit.gpu.numerics import exact_product, rounded_product, verify_everywhere

    verify_everywhere(gpu, [exact_product(gpu), rounded_product(gpu)])


@check(category=CATEGORY, scope="gpu", needs=[kernels], catches=[drop("launch", REPEATS), flip_bit("launch", REPEATS)])
def repeats_give_the_same_bits(gpu: Gpu) -> None:
    """A marginal unit errs only now and then, and often by less than any tolerance would show."""
    from hva.kit.gpu.numerics import rounded_product, verify_everywhere

    verify_everywhere(gpu, [rounded_product(gpu, rounds=1 if gpu.stands_in else 16)], REPEATS)


@check(
    category=CATEGORY, scope="host", timeout_s=120, needs=[kernels, _two_of_a_model], catches=[flip_bit("launch", 2)]
)
def gpus_of_a_model_give_the_same_bits(gpu: Gpu) -> None:
    """Ranks that compute the same thing must agree to the bit, or the replicas of a model drift apart."""
    complaints = [complaint for ordinals in _models(gpu) for complaint in _compare(gpu, ordinals)]
    if complaints:
        first = next((each for each in complaints if each.error), complaints[0])
        raise Mismatch("; ".join(map(str, complaints)), call=first.call, error=first.error)
    gpu.trial.note(f"{sum(map(len, _models(gpu)))} GPUs")


def _models(gpu: Gpu) -> list[list[int]]:
    """Returns the ordinals of each model that the host has more than one of."""
    models: dict[object, list[int]] = {}
    for ordinal, device in enumerate(gpu.runtime.devices):
        models.setdefault((device.name, device.arch), []).append(ordinal)
    return [ordinals for ordinals in models.values() if len(ordinals) > 1]


def _compare(gpu: Gpu, ordinals: list[int]) -> list[Mismatch]:
    """Compares one block of each GPU, and returns every complaint. Other checks compare a GPU's own units."""
    from hva.kit.gpu.numerics import Replicas, majority_vote, rounded_product
    from hva.kit.numbers import difference

    problem, complaints, names, results = rounded_product(gpu), [], [], []
    for ordinal in ordinals:
        try:
            results.append(Replicas(gpu.other(ordinal), problem, blocks=1).verify())
            names.append(gpu_name(gpu, ordinal))
        except DriverError as error:
            complaints.append(Mismatch(f"{gpu_name(gpu, ordinal)}: {error}", call=error.call, error=error.name))
        except Mismatch as error:
            complaints.append(error)
    usual, odd = majority_vote([result.tobytes() for result in results]) if results else (0, [])
    agreeing = len(results) - len(odd)
    for each in odd:
        others = f"{agreeing} GPUs that agree" if agreeing > 1 else names[usual]
        how = difference(problem.number, results[each], results[usual])
        complaints.append(Mismatch(f"{problem.what}: {names[each]} differs from {others}: {how}"))
    return complaints
