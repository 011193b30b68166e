"""A `--checks` file that gives the hosts of made_up_fleet.py GPUs of their own, and noisy figures.

The JSON in HVA_TEST_WEEK has the `week`, each host's `gpus` as numbers, and a `speed` by the number.
"""

import json
import os
import random

from msgspec.structs import replace

from hva import check
from hva.kit.trial import Trial
from hva.model.messages import ReadMachine
from hva.model.metric import Metric, Receipt
from support import made_up_fleet

WEEK = json.loads(os.environ["HVA_TEST_WEEK"])
NOISE = 0.01
answer = made_up_fleet.answer


def answer_with_own_gpus(task, trial):
    facts = answer(task, trial)
    if not isinstance(task, ReadMachine):
        return facts
    numbered = zip(facts.topology.gpus, WEEK["gpus"][facts.name], strict=True)
    gpus = tuple(replace(gpu, uuid=f"GPU-c0de{number:012x}", serial=f"69240{number:04}") for gpu, number in numbered)
    return replace(facts, topology=replace(facts.topology, gpus=gpus))


@check("pair_own_copies", category="site/x")
def own_copies(trial: Trial):
    ordinal = trial.slot.placement.gpu
    number = WEEK["gpus"][trial.facts.name][ordinal]
    chance, speed = random.Random(f"{WEEK['week']} {number}"), WEEK["speed"].get(str(number), 1)
    receipt = Receipt(device=f"GPU {ordinal}")
    for name, unit, value in (("h2d", "GB/s", 55 * speed), ("d2h", "GB/s", 52 * speed), ("launch", "us/op", 4)):
        trial.metrics.append(Metric.of(name, unit, [value * chance.gauss(1, NOISE)] * 3, 1 << 26, receipt))


made_up_fleet.worker._answer = answer_with_own_gpus
