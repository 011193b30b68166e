"""Keeps a hook off the devices that others use. Where a run would wait for a device, a hook leaves it alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from hva.agent.loop import Loop
from hva.gate.plan import slots_for
from hva.gate.sharing import busy_slots, gpus_used, locks_for, nics_used
from hva.launch.session import Session
from hva.model.errors import DeviceInUseError
from hva.model.facts import RankSlot
from hva.model.occupancy import Devices
from hva.model.spec import CheckSpec, Unmet
from hva.runner.draft import Draft
from hva.runner.sharing import claim_on, find_busy_gpus
from hva.runner.survey import Needs
from hva.runner.turns import Turn


@dataclass
class Room:
    """For a run of one rank, whose `lock_wait_s` is 0."""

    loop: Loop
    # Why every GPU, or every NIC, is to be left alone, if it is.
    gpus_off_limits: str = ""
    nics_off_limits: str = ""
    # The checks that some device was spared, and why.
    spared: dict[str, str] = field(default_factory=dict)

    def make(self, session: Session, draft: Draft, specs: Sequence[CheckSpec]) -> dict[tuple[str, RankSlot], Unmet]:
        """The unmet needs. A device in use is withheld, and no need is judged on it: that would open a context."""
        survey = draft.survey
        [(host, facts)] = survey.facts.items()
        turn = Turn(self.loop, session.settings.config, "hva hook")

        def held_by(devices: Devices) -> str:
            try:
                turn.wait(facts.name, devices, partial(claim_on, session, host))
            except DeviceInUseError:
                return f"another run holds {', '.join(devices.values())}"
            return ""

        gpus = sorted(gpus_used(specs, survey.slots, survey.facts)[host])
        held = {gpu: why for gpu in gpus if (why := self.gpus_off_limits or held_by(locks_for(facts, [gpu], [])))}
        nics = nics_used(specs, survey.slots, survey.facts, session.settings.config)[host]
        nics_held = (self.nics_off_limits or held_by(locks_for(facts, [], nics))) if nics else ""
        draft.warnings += dict.fromkeys(turn.warnings)
        survey.findings += find_busy_gpus(session, survey, specs if len(held) < len(gpus) else [])
        survey.slots = [replace(slot, busy_gpus=(*held.items(), *slot.busy_gpus)) for slot in survey.slots]

        needs, unmet = Needs(session), {}
        for spec in specs:
            slots = slots_for(spec, survey.slots)
            spared = dict.fromkeys(slots, nics_held) if nics_held and "nic" in spec.parts else busy_slots(spec, slots)
            lacking = needs.of_check(spec, [slot for slot in slots if slot not in spared])
            lacking |= {slot: Unmet("withheld", why) for slot, why in spared.items()}
            unmet.update({(spec.id, slot): why for slot, why in lacking.items()})
            if spared:
                self.spared[spec.id] = next(iter(spared.values()))
        return unmet
