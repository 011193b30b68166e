"""The text of a new check, which fails until its body is written."""

import keyword
import re
import textwrap

from hva.gaps.names import kind_of
from hva.gaps.proposals import Proposal
from hva.views.text import one_line

_TEMPLATE = '''\
from hva import {imports}


@check("{id}", category="{category}", {needs}catches=[{fault}("{op}")])
def {function}({device}: {fixture}, meter: Meter) -> None:
    """{purpose}"""
    for _ in meter.rounds("{id}.lat", "{op}"):
        exercise({device})
    exercise({device})
    meter.verified("the comparison in exercise()")


def exercise({device}: {fixture}) -> None:
{guidance}
    raise NotImplementedError("{id} has no body yet")
'''
# The fault of a check that is about no one call, and the lines of a body that catches it.
_GENERAL = {
    "gpu": (
        "memcpy",
        "source, target = gpu.pinned(4096, Pattern(1)), gpu.alloc(4096)",
        "gpu.copy(target, source)",
        "target.expect(Pattern(1))",
    ),
    "nic": (
        "post_send",
        "source, target = nic.region(4096, Pattern(1)), nic.region(4096)",
        "near, far = nic.loopback()",
        "near.run(write(source, target.remote))",
        "target.expect(Pattern(1))",
    ),
}


def skeleton(check_id: str, category: str, item: Proposal | None) -> str:
    call = item.exercised_as if item else None
    device = "nic" if (kind_of(call) == "verbs" if call else category.startswith("verbs")) else "gpu"
    api = kind_of(call) if call and device == "gpu" else None
    op, *example = (call,) if call else _GENERAL[device]
    fault = "drop" if not call or device == "gpu" else "fail"
    guidance = [f'Make the call: {device}.call("{call}", ...), with ctypes values.'] if call else []
    if api == "cuda":
        guidance.append("If cuda.h renames it, as with _v2, use that name here and above: the plain one is an old ABI.")
    if item:
        guidance.append(f"Assert that {item.verify}.")
        guidance += [f"The library calls it beside {', '.join(item.calls_around)}."] if item.calls_around else []
    guidance.append("Take expected values from the vendor's specification. Then run `hva prove` on it.")
    guidance += ["For example:"] if example else []
    name = re.sub(r"\W", "_", check_id).lower()
    imports = sorted([device.title(), "Meter", "check", fault, *(["runs_on"] if api else [])])
    imports = sorted([*imports, *(name for name in ("Pattern", "write") if f"{name}(" in "".join(example))])
    usable = name.isidentifier() and not keyword.iskeyword(name) and name not in ("exercise", *imports)
    return _TEMPLATE.format(
        imports=", ".join(imports),
        id=check_id,
        category=category,
        needs=f'needs=[runs_on("{api}")], ' if api else "",
        fault=fault,
        op=op,
        function=name if usable else f"check_{name}",
        device=device,
        fixture=device.title(),
        purpose=_purpose(item),
        guidance="\n".join([*map(_comment, guidance), *(f"    #     {line}" for line in example)]),
    )


def _purpose(item: Proposal | None) -> str:
    if item is None or not item.sites:
        return "Say here why a collective library needs this."
    return re.sub(r'["\\]', "_", one_line(f"The library calls {item.call}, at {item.sites[0]}."))


def _comment(text: str) -> str:
    return textwrap.fill(one_line(text), 116, initial_indent="    # ", subsequent_indent="    # ")
