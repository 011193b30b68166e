"""Finds out whether a host's rails reach each other. Many fabrics keep them apart, and nothing on the host says so."""

from hva.drivers.errors import DriverError
from hva.kit.outcomes import Mismatch, NotCovered
from hva.kit.trial import Trial
from hva.kit.verbs.nic import Nic
from hva.kit.verbs.work import write
from hva.kit.world import HostWorld

# It fits one packet at any MTU, so a path that loses large packets counts as there, and fails the collective.
_SIZE = 64


def require_rails_to_meet(trial: Trial) -> None:
    """Writes from each rank's port to the next rank's. Raises NotCovered on all ranks unless every write arrives."""
    world = trial.fixture(HostWorld)
    with trial.scope():
        nic = Nic(trial)
        forward, backward, region = nic.qp(), nic.qp(), nic.region(_SIZE)
        forwards, backwards = world.allgather(forward.endpoint), world.allgather(backward.endpoint)
        ahead = (world.rank + 1) % world.size
        target, failure = world.allgather(region.remote)[ahead], ""
        way = f"{nic.port.address.name} doesn't reach {backwards[ahead].address.name}"
        try:
            backward.connect(forwards[world.rank - 1])
            forward.connect(backwards[ahead])
        except (DriverError, Mismatch) as error:
            failure = f"{nic.port.address.name} can't connect to its neighbours ({error})"
        if not any(failures := world.allgather(failure)):
            try:
                forward.run(write(nic.region(_SIZE), target))
            except Mismatch:
                failure = way
            failures = world.allgather(failure)
    if any(failures):
        raise NotCovered(f"the host's rails are apart: {next(filter(None, failures))}")
