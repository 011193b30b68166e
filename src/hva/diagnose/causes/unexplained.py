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
        "site-code-failed",
        "A site's own check or need has ended with an error",
        symptoms="A check of a `--checks` file or an installed package fails, and its reason gives a file and a line.",
        remedy="mend the site's code, or install what it lacks on that host; the machine was not judged. To blame "
        "the machine, a check uses `assert` or `machine.error`",
        of_the_machine=False,
    ),
    Cause(
        "unknown",
        "The cause is unknown",
        symptoms="A check fails, and the simpler work that hva then tries succeeds.",
        remedy="`hva explain CHECK` says what the check expects; if it fails each time, send the report to the "
        "driver's vendor",
    ),
)
