"""Two sweeps of a fleet, compared."""

from hva.measure.compare import compare
from support.scripted_fleet import WHOLE, fabric


def test_only_the_port_that_broke_has_regressed_although_most_passes_are_omitted(sweep):
    before, after = (
        sweep(*40 * [WHOLE], session=fabric([port], seen={"loopback": "fails"})) for port in ("n1/mlx5_1", "n39/mlx5_0")
    )
    assert before.tests[0].omitted_results
    comparison = compare([before], [after], 0.1)
    assert [
        [(str(each.part), each.regression) for each in some] for some in (comparison.statuses, comparison.findings)
    ] == [[("n39/mlx5_0", True), ("n1/mlx5_1", False)]] * 2
