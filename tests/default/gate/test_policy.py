import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hva.gate.conditions import compare_versions, parse_when
from hva.gate.policy import COLUMNS, parse_policy
from hva.model.environment import Environment, RdmaDevice
from hva.model.errors import UsageError


def parse(text):
    return parse_policy(text.encode(), "p.csv")


def cells(policy):
    return [[row.pattern, row.check_class, row.when, row.expected, row.ticket, row.reason] for row in policy.rows]


def test_a_row_is_cut_at_its_first_five_commas():
    policy = parse(
        '# a "comment\n\n a , regression \nb\t,Known_Broken,rocm >= 7;gpu<4,PASS,T-1, "slow", then, 5" off\n'
    )
    assert cells(policy) == [
        ["a", "must_pass", "", "fail", "", ""],
        ["b", "known_failure", "rocm >= 7;gpu<4", "pass", "T-1", '"slow", then, 5" off'],
    ]


ROWS = st.lists(
    st.tuples(
        st.sampled_from(["Memset_Sync", "vat_*", "*", "a[0-9]?"]),
        st.sampled_from(["must_pass", "known_failure", "skip", "na"]),
        st.sampled_from(["", "rocm>=7.1", "gpu < 4;!sym:libionic", "applies"]),
        st.sampled_from(["fail", "pass", "skip", "none"]),
        st.sampled_from(["", "ROCM-1", "a, b"]),
        st.text('ab é,;"#\t\n', max_size=12).map(str.strip),
    ).map(list),
    max_size=5,
)


@given(
    rows=ROWS,
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
    preamble=st.sampled_from(
        [[], [list(COLUMNS)], [["# a note, with a comma"], [""] * 6, [c.title() for c in COLUMNS]]]
    ),
    padding=st.integers(0, 3),
)
def test_a_spreadsheets_file_reads_like_a_clean_one(rows, separator, quoting, newline, encoding, preamble, padding):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=newline)
    writer.writerows(row + [""] * padding for row in preamble + rows)
    assert cells(parse_policy(text.getvalue().encode(encoding), "p.csv")) == rows


@given(st.binary(max_size=60) | st.text('a,;\t"\n#NAskip<=1 ', max_size=40).map(str.encode))
def test_any_file_is_either_read_or_refused_with_its_line(data):
    refusal = "p.csv:1: "
    try:
        assert all(row.pattern for row in parse_policy(data, "p.csv").rows)
    except UsageError as error:
        refusal = str(error)
    assert re.fullmatch(r"p\.csv:\d+: .*", refusal)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a", "has no class"),
        ("a,,rocm>1", "has no class"),
        ("a,MAYBE", "unknown class"),
        (",SKIP", "neither a check's id nor a glob"),
        ("a,KNOWN_FAILURE,,crash", "unknown `expected`"),
        ("a;SKIP;rocm>7;gpu<4", "unknown `expected`"),
        ("a,SKIP,rocm=7", "`when` term"),
        ("a,SKIP,gpu>1.5", "`when` term"),
        ("a,SKIP,kernel>5", "`when` term"),
        ("a,SKIP,sym:", "`when` term"),
        ("class,test", "must be in the order"),
        ('a,SKIP,,,,"stray\nb,MUST_PASS\nc,SKIP,,,,5"', "closes only after further rows"),
    ],
)
def test_a_bad_row_is_refused(row, cause):
    with pytest.raises(UsageError, match=f"^p.csv:3: .*{cause}"):
        parse(f'x,NA,,,,"two\nlines"\n{row}\n')


def test_exact_rows_beat_globs_and_the_longest_literal_prefix_beats_the_rest():
    policy = parse("*,NA\nvat_*,NA\nvat_rc*,NA\nvat_rc_qp,NA\nvat_rc?qp*,NA\nvat_rc_x*y,NA")
    lines = {
        name: [row.line for row in policy.rows_for(name)] for name in ("vat_rc_qp", "vat_rc_qp2", "vat_rc_x", "Vat")
    }
    assert lines == {"vat_rc_qp": [4], "vat_rc_qp2": [3, 5], "vat_rc_x": [3], "Vat": [1]}


@given(st.lists(st.integers(0, 20), min_size=1, max_size=4), st.lists(st.integers(0, 20), min_size=1, max_size=4))
def test_versions_compare_as_numbers_padded_with_zeros(one, other):
    order = compare_versions(".".join(map(str, one)) + "-rc1", ".".join(map(str, other)))
    one, other = ((parts + [0] * 4)[:4] for parts in (one, other))
    assert (order < 0, order == 0) == (one < other, one == other)


@pytest.mark.parametrize(
    ("when", "holds"),
    [
        ("rocm>7.2;rocm==7.12.0;rocm!=7.1;rocm<=7.12", True),
        ("rocm>=7.2;gpu>0", False),
        ("gpu==0;fw>=28.40;sym:here;!sym:absent", True),
        ("cuda>=0", False),
        ("cuda!=12", False),
        ("driver<999", False),
    ],
)
def test_every_term_must_hold_and_an_unknown_version_never_does(when, holds):
    nics = (RdmaDevice(device="ours", fw_ver="28.41.1000"), RdmaDevice(device="other", fw_ver="1"))
    environment = Environment(rocm_version="7.12", rdma_devices=nics, symbols={"here": True, "absent": False})
    assert all(term.holds(environment, applies=True) for term in parse_when(when)) == holds
