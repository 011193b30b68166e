"""Causes that a measurement shows."""

from hva.diagnose.table import Cause

TITLE = "Speed"
CAUSES = (
    Cause(
        "slow-for-its-link",
        "A path carries much less than its link is built for",
        symptoms="Collectives work, at a half or less of the expected bus bandwidth.",
        remedy="look for a downtrained link, ACS or a translating IOMMU on the path, and for other traffic on it",
    ),
    Cause(
        "slower-than-siblings",
        "A device or link is slower than others of its kind",
        symptoms="A straggler: every collective that includes this device runs at its pace.",
        remedy="compare its link, clocks, temperature and power limit with its siblings'; reseat or replace it",
    ),
    Cause(
        "slower-than-required",
        "A figure is below its floor or above its ceiling",
        symptoms="The node is slower than the site, or the check, allows.",
        remedy="run `hva compare` against a report of a good node, to see what else differs",
    ),
    Cause(
        "measurement-implausible",
        "A figure is too good to be true",
        symptoms="A rate above the link's physical one, or a time that doesn't grow with the size.",
        remedy="don't rely on the figure: either hva's timer is wrong here, or a hypervisor misreports the link",
    ),
    Cause(
        "measurement-missing",
        "A required figure was not measured",
        symptoms="A floor or ceiling names no metric of the run, or a run that was to measure has no figure.",
        remedy="check the name against `hva --kind perf`, and run the checks that measure it on an idle device",
        of_the_machine=False,
    ),
)
