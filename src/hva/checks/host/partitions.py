"""The InfiniBand partition that a job's traffic would be in."""

from collections import Counter
from collections.abc import Sequence

from hva.checks.host.ports import folder_of
from hva.kit.host import Damage, Machine, causes, host_check
from hva.placement.fabric import NicPort
from hva.placement.job_settings import FULL_MEMBER, PARTITION, full_indexes, index_of_partition, nccl_pkey_index

_SETTING = "NCCL_IB_PKEY"


def _with_keys(machine: Machine, *keys: int) -> Damage | None:
    """Makes every port InfiniBand, with just these keys in its table."""
    files = {
        f"{folder_of(rail)}/pkeys/{index}": f"{key:#06x}"
        for rail in machine.rails()
        for index, key in enumerate((*keys, *[0] * len(rail.port.pkeys)))
    }
    files |= {f"{folder_of(rail)}/link_layer": "InfiniBand" for rail in machine.rails()}
    return Damage(files, {_SETTING: "0"}) if files and machine.config.partition_key is None else None


@causes("partition-key-unusable")
def key_in_place_of_its_index(machine: Machine) -> Damage | None:
    return Damage(environ={_SETTING: "0x8123"}) if machine.config.partition_key is None else None


@causes("partition-missing")
def limited_member_only(machine: Machine) -> Damage | None:
    return _with_keys(machine, 0x7FFF)


@host_check("ports", key_in_place_of_its_index, limited_member_only)
def nccl_would_use_a_full_partition_key(machine: Machine) -> None:
    """NCCL takes the key at one index on every port, and two limited members of a partition can't talk."""
    rails = [rail for rail in machine.rails() if rail.port.link_layer in ("InfiniBand", "Ethernet")]
    machine.require(rails, "no ACTIVE InfiniBand or RoCE port is in scope")
    infiniband = [rail for rail in rails if rail.port.link_layer == "InfiniBand"]
    seen = [rail for rail in rails if rail.port.pkeys or rail not in infiniband]
    faults = {rail: fault for rail in seen if (fault := _fault_of(machine, rail, seen))}
    sound = [rail for rail in machine.rails() if rail not in faults]
    for rail, (cause, summary) in faults.items():
        machine.report(cause, rail, summary, sure=machine.needs_rail(rail))
    keys = {_key_of(machine, rail) for rail in seen if rail in infiniband and rail in sound}
    machine.note(", ".join(f"{key:#06x}" for key in sorted(keys)) or "RoCE has one key")
    machine.require_seen((rail for rail in rails if rail not in seen), "the table of partition keys")


def _key_of(machine: Machine, rail: NicPort) -> int:
    """Returns the key that a job would use, or 0 for an empty slot."""
    keys, wanted = rail.port.pkeys, machine.config.partition_key
    index = nccl_pkey_index(machine.environ) if wanted is None else index_of_partition(keys, wanted)
    return keys[index] if index is not None and index < len(keys) else 0


def _usual_key(machine: Machine, rail: NicPort, rails: Sequence[NicPort]) -> int | None:
    """Returns the full key that most ports of its kind would use. Rails may each have a partition of their own."""
    keys = [_key_of(machine, other) for other in rails if other.kind == rail.kind]
    key, count = Counter(keys).most_common(1)[0]
    return key if 2 * count > len(keys) and key & FULL_MEMBER and key & PARTITION else None


def _fault_of(machine: Machine, rail: NicPort, rails: Sequence[NicPort]) -> tuple[str, str] | None:
    """Returns the cause and the summary."""
    wanted, index = machine.config.partition_key, nccl_pkey_index(machine.environ)
    who = machine.facts.topology.setting(_SETTING) if _SETTING in machine.environ else f"NCCL, with no {_SETTING},"
    if rail.port.link_layer == "Ethernet":
        summary = f"{who} takes index {index}, and a RoCE port has only the partition key at index 0"
        return ("partition-key-unusable", summary) if index and wanted is None else None
    keys, key, usual = rail.port.pkeys, _key_of(machine, rail), _usual_key(machine, rail, rails)
    if key & FULL_MEMBER and key & PARTITION and usual in (None, key):
        return None
    if wanted is not None:
        return "partition-missing", f"it is {'only a limited' if key else 'no'} member of partition_key {wanted:#06x}"
    summary = f"{who} takes index {index}, which holds "
    summary += f"the partition key {key:#06x}" if key & PARTITION else "no partition key"
    summary += ", of a limited member" if key & PARTITION and not key & FULL_MEMBER else ""
    if usual:
        here = f"at index {keys.index(usual)}" if usual in keys else "absent"
        return "partition-missing", f"{summary}; its siblings have {usual:#06x} there, which is {here} here"
    if not (full := full_indexes(keys)):
        return "partition-missing", f"{summary}; the port is a full member of no partition"
    return "partition-key-unusable", f"{summary}; {_SETTING}={full[0]} would take {keys[full[0]]:#06x}"
