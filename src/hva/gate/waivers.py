"""Matches a site's waivers with findings."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from functools import cached_property

from msgspec.structs import replace

from hva.diagnose.table import Cause
from hva.model.errors import UsageError, near_misses
from hva.model.inventory import Inventory
from hva.model.parts import Part
from hva.model.result import Finding, WaiverMark
from hva.model.settings import Waiver

# Any fault may be behind these.
_UNEXPLAINED = ("unknown", "check-failed", "need-broken")
# These say that something was not checked.
_UNCHECKED = ("no-devices", "probe-failed", "nothing-paired", "host-lost", "host-unlike-the-flags")
# Where these name no device, they stand for any number of them.
_COUNTS = ("fewer-than-expected", "nic-missing", "gpu-missing")
_PORT_LACKS = ("port-down", "nic-missing")
_KIND_OF_SERIAL = re.compile(r"^(guid|serial|uuid|mac) ")
_GUID = re.compile(r"(?:0x)?((?:[0-9a-f]{2}:?){8})")
# A hook leaves the usual PCI domain out, and nvidia-smi doubles it.
_BEFORE_AN_ADDRESS = re.compile(r"(?<=[ /])(nic )?(0{4,8}:)?(?=(\w+:)?\w\w:\w\w\.\d)")


def refuse_bad_causes(waivers: Sequence[Waiver], causes: Mapping[str, Cause]) -> None:
    """Raises UsageError for a cause that is unknown or can't be waived."""
    for waiver in waivers:
        whose = f"the waiver for {waiver.part}"
        if waiver.cause not in causes:
            hint = near_misses(waiver.cause, causes) or "; a finding gives its cause in brackets"
            raise UsageError(f"{whose}: there is no cause {waiver.cause!r}{hint}")
        if waiver.cause in _UNEXPLAINED:
            raise UsageError(f"{whose}: {waiver.cause} can't be waived, because any fault may be behind it")
        if waiver.cause in _UNCHECKED or not causes[waiver.cause].of_the_machine:
            raise UsageError(f"{whose}: {waiver.cause} can't be waived, because it says that hva could not do its work")


class Waivers:
    """The waivers of one run, on its day. `findings` are all of that run's."""

    def __init__(self, waivers: Sequence[Waiver], day: date, inventory: Inventory, findings: Sequence[Finding]) -> None:
        self._day, self._findings = day, findings
        self._cards = {(host, card.device): card for host, own in inventory.items() for card in own.cards}
        # A hook knows its host by the full name, and a fleet by the one that it was given.
        short = {host: host.partition(".")[0] for host in inventory}
        uses = Counter(short.values())
        self._hosts = {
            host: {host, name} if uses[name] == 1 and not name.isdigit() else {host} for host, name in short.items()
        }
        # Of several for one finding, the one that lasts longest.
        self._latest = {(each.cause, _key(each.part)): each for each in sorted(waivers, key=lambda each: each.until)}

    def applied(self, finding: Finding) -> Finding:
        """Returns the finding with its waiver's mark, and as a warning while that holds."""
        if not (waivers := self._of(finding)):
            return finding
        until, reasons = min(each.until for each in waivers), dict.fromkeys(each.reason for each in waivers)
        mark = WaiverMark(reason="; ".join(reasons), until=until, expired=until < self._day, severity=finding.severity)
        return replace(finding, waiver=mark, severity=finding.severity if mark.expired else "warning")

    def hold_for(self, part: Part, causes: Sequence[str]) -> bool:
        """Tells whether a part has a waiver of one of these causes that has not run out."""
        return any((waiver := self._of_part(cause, part)) and waiver.until >= self._day for cause in causes)

    def may_need_serials(self) -> bool:
        """Tells whether a card's serial number could yet waive an error."""
        causes = {each.cause for each in self._unwaived_errors}
        return any(each.cause in causes and "/" not in name for (_, name), each in self._latest.items())

    def idle(self) -> Iterator[str]:
        """Yields a note for each waiver that is for a part of the run's hosts, and that matched no finding."""
        used = {(each.cause, _key(each.part)) for finding in self._findings for each in self._of(finding)}
        hosts = {_key(name) for names in self._hosts.values() for name in names}
        serials = {_key(name) for card in self._cards.values() for name in (card.id, card.serial)}
        for key, waiver in self._latest.items():
            here = key[1] in serials or key[1].partition("/")[0] in hosts
            if key not in used and ((hint := self._hint(waiver)) or here):
                hint = hint or f"; it ran out after {waiver.until}" * (waiver.until < self._day)
                yield f"the waiver of {waiver.cause} on {waiver.part} matched no finding{hint}"

    def _hint(self, waiver: Waiver) -> str:
        """Names the error that the waiver may have been meant for."""
        key = _key(waiver.part)
        its_host = {re.split(end, key)[0] for end in ("[/ :]", "[/ :.]")}
        for finding in self._unwaived_errors:
            named = any(key in self._names(part) for part in finding.parts)
            hosts = {_key(name) for part in finding.parts for name in self._hosts.get(part.host, ())}
            alike = finding.cause == waiver.cause and not hosts.isdisjoint(its_host)
            if named and alike and _is_a_count(finding):
                return "; it holds only while exactly one device is lacking"
            if named or alike:
                return f"; there is {finding.cause} on {finding.part}"
        return ""

    @cached_property
    def _unwaived_errors(self) -> list[Finding]:
        return [each for each in self._findings if each.severity == "error" and not self._of(each)]

    def _of(self, finding: Finding) -> list[Waiver]:
        """Returns the waivers that together cover all of a finding, or none."""
        if _is_a_count(finding) and (ports := self._of_lacking_ports(finding)):
            return ports
        if _is_a_count(finding) and finding.lacking != 1:
            return []
        if whole := self._latest.get((finding.cause, _key(finding.part))):
            return [whole]
        each_part = [self._of_part(finding.cause, part) for part in finding.parts]
        return [each for each in each_part if each] if all(each_part) else []

    def _of_lacking_ports(self, count: Finding) -> list[Waiver]:
        """Returns the waivers of the ports that a host lacks to meet --expect, if all of them have one."""
        if (count.cause, count.parts[0].device) != ("fewer-than-expected", "NICs") or not count.lacking:
            return []
        # Findings of different kinds may be about the same port, so only one kind is counted.
        kinds: dict[tuple[str, str], list[Waiver]] = {}
        for each in self._findings:
            if each.cause in _PORT_LACKS and each.severity == "error" and len(each.parts) == 1:
                [part] = each.parts
                if part.host == count.parts[0].host:
                    kind = (each.cause, part.kind)
                    found = [*kinds.get(kind, ()), *self._of(each)]
                    # Each GPU on a switch may stand for the same absent NIC.
                    most = 1 if _is_a_count(each) else count.lacking
                    kinds[kind] = sorted(found, key=lambda waiver: waiver.until, reverse=True)[:most]
        return next((waivers for waivers in kinds.values() if len(waivers) == count.lacking), [])

    def _of_part(self, cause: str, part: Part) -> Waiver | None:
        found = filter(None, (self._latest.get((cause, name)) for name in self._names(part)))
        return max(found, key=lambda each: each.until, default=None)

    def _names(self, part: Part) -> list[str]:
        """Returns what a waiver may call a part. A NIC stands for its ports, and a host for none of its devices."""
        whole = replace(part, device=part.nic_name or part.device)
        forms, serials = [part, whole], list[str]()
        if whole.kind in ("gpu", "nic", "card") and (card := self._cards.get((whole.host, whole.device))):
            forms += [replace(whole, device=card.bdf)] if card.bdf else []
            serials = [card.id, card.serial]
        names = (str(replace(each, host=host)) for each in forms for host in self._hosts.get(part.host, [part.host]))
        return [_key(name) for name in (*names, *serials) if name]


def _is_a_count(finding: Finding) -> bool:
    of_no_device = any(part.kind in ("host", "component") for part in finding.parts)
    return finding.cause in _COUNTS and (of_no_device or finding.lacking is not None)


def _key(name: str) -> str:
    """Spells a part's name in one way, whichever tool printed it."""
    key = _KIND_OF_SERIAL.sub("", re.sub(" ?/ ?", "/", name.casefold()))
    return guid[1].replace(":", "") if (guid := _GUID.fullmatch(key)) else _BEFORE_AN_ADDRESS.sub("", key)
