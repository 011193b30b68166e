"""The causes that hva gives when no rule holds."""

from hva.diagnose.table import Cause

TITLE = "When no rule holds"
CAUSES = (
    Cause(
        "need-broken",
        "A device or library that checks need is broken",
        symptoms="Checks fail with `it could not start`, all for one reason.",
        remedy="fix what the message names; `hva --filter-category 'host/*'` and dmesg may say more",
    ),
    Cause(
        "unknown",
        "The cause is unknown",
        symptoms="A check fails, and the simpler work that hva then tries succeeds.",
        remedy="`hva explain CHECK` says what the check expects; if it fails each time, send the report to the "
        "driver's vendor",
    ),
)
