"""Works out which GPUs the visibility masks leave to a runtime, and in what order."""

from collections.abc import Mapping, Sequence

from hva.machine.files import parse_number

# The ways in which users and schedulers write "no GPU". A mask that names an absent GPU is a fault, not a choice.
_EMPTY_MASKS = ("", "-1", "none", "void", "nodevfiles")


def masks_for(vendor: str, api: str, environ: Mapping[str, str]) -> list[str]:
    """Returns the variables that are set and that the runtime obeys, in the order in which it applies them."""
    if vendor == "amd":
        upper = ("GPU_DEVICE_ORDINAL",) if api == "opencl" else ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
        chosen = sorted((name for name in upper if name in environ), key=lambda name: not environ[name])
        return [name for name in ("ROCR_VISIBLE_DEVICES", *chosen[:1]) if name in environ]
    name = "CUDA_VISIBLE_DEVICES" if vendor == "nvidia" else "ZE_AFFINITY_MASK"
    return [name] if name in environ else []


def select(mask: str, uuids: Sequence[str | None]) -> list[int]:
    """Returns the positions that a mask picks, by number or by the start of a UUID. Its first bad entry ends it."""
    picked: list[int] = []
    for entry in mask.lower().replace(" ", "").split(","):
        if entry.startswith("gpu-"):
            matches = [position for position, uuid in enumerate(uuids) if (uuid or "").lower().startswith(entry)]
            position = matches[0] if matches else None
        else:
            position = parse_number(entry)
        if position is None or not 0 <= position < len(uuids):
            break
        if position not in picked:
            picked.append(position)
    return picked


def hides_all(mask: str) -> bool:
    return mask.partition(",")[0].strip().lower() in _EMPTY_MASKS


def count_wanted(mask: str) -> int:
    """Counts the GPUs that a mask means to pick. A -1 ends it on purpose."""
    entries = [entry for entry in mask.lower().replace(" ", "").split(",") if entry]
    return len(set(entries[: entries.index("-1")] if "-1" in entries else entries))
