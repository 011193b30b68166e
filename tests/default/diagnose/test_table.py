import re

import pytest

from hva.diagnose.table import causes_by_code, families, finding
from hva.model.parts import Part


def test_each_cause_has_a_code_of_its_own_and_all_its_texts():
    rows = [cause for family in families() for cause in family.causes]
    assert len(rows) == len(causes_by_code())
    assert [
        cause for cause in rows if not (re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", cause.code) and all(cause[:4]))
    ] == []


def test_a_finding_takes_the_tables_remedy_unless_it_has_a_more_exact_one():
    assert (
        finding("port-down", Part("nic", "node1", "mlx5_0"), "it is DOWN").remedy
        == causes_by_code()["port-down"].remedy
    )
    assert (
        finding("port-down", Part("nic", "node1", "mlx5_0"), "it is DOWN", remedy="plug it in").remedy == "plug it in"
    )


def test_no_finding_can_be_made_of_a_cause_that_the_table_lacks():
    with pytest.raises(ValueError, match="there is no cause"):
        finding("gremlins", Part("host", "node1"), "it is broken")
