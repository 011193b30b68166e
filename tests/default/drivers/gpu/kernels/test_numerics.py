"""The arithmetic kernels as C, against numpy."""

import numpy as np
import pytest

from hva.kit.gpu.numerics import Replicas, exact_product, reduction, reductions, verify_everywhere
from hva.kit.numbers import NUMBERS, OPERATIONS
from support.gpu import on_gpu


@pytest.mark.parametrize("name", ["fp16", "bf16"])
def test_every_half_precision_value_converts_and_rounds_as_numpys_does(name):
    number = NUMBERS[name]
    every = np.arange(1 << 16, dtype=number.bits)
    every = every[~np.isnan(number.decode(every))]
    rows = np.stack([every, np.random.default_rng(3).permutation(every)])

    def body(gpu):
        for operation in OPERATIONS:
            Replicas(gpu, reduction(number, operation, rows, "every value"), blocks=1).verify()

    result = on_gpu("sim-cuda", body)
    assert result.outcome == "pass", result


def test_each_type_and_the_largest_matrices_stay_within_their_memory():
    def body(gpu):
        verify_everywhere(gpu, [exact_product(gpu), *(next(reductions(gpu, name)) for name in NUMBERS)])

    assert on_gpu("sim-hip", body).reason == "on 4 of 4 compute units"
