"""pyarrow's reading of a CSV file is the csv module's, wherever its blocks end."""

from unittest import mock

import hypothesis
import hypothesis.strategies as st
import pytest

from task_builder.runtime.data import DataError, arrow_text, text
from task_builder.runtime.data.cells import plain_numbers
from task_builder.runtime.data.formats import csv_table, open_table
from task_builder.runtime.data.table import Source

PLAIN = st.sampled_from(
    ["1", "007", " 2.5", "é", "", '"a,b"', '"a""b"', '"two\nlines"', "c", "#", "\ufeffa", "\0"]
)
ODD = st.text('a,"\r\n \t', max_size=4)
ROWS = st.lists(st.lists(st.one_of(*[PLAIN] * 5, ODD), min_size=3, max_size=3).map(",".join), max_size=8)


def rows_of(path):
    try:
        table = open_table(Source(path, expected=["a"], check_header=lambda names: None))
        chunks = table.chunks([0, 1, 2], 3)
        return [
            (number, [each.cells[column][index].strip() for column in range(3)])
            for each in chunks
            for index, number in enumerate(each.rows)
        ]
    except DataError:
        return "refused"


@hypothesis.settings(max_examples=400, deadline=None, derandomize=True)
@hypothesis.given(ROWS, st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 60), st.booleans())
def test_the_rows_and_their_numbers_are_the_same(tmp_path_factory, rows, end, block, ends_a_line):
    path = tmp_path_factory.getbasetemp() / "table.csv"
    path.write_bytes((end.join(["a,b,c", *rows]) + end * ends_a_line).encode())
    with mock.patch.object(csv_table, "split_block", return_value=None):
        expected = rows_of(path)
    with mock.patch.object(text, "_BLOCK", block):
        assert rows_of(path) == expected


def test_pyarrow_takes_an_ordinary_block_and_guesses_no_type():
    cells = arrow_text.split_block(
        '007,"a\n""b""",NA\r\n12345678901234567890,,true\r\n', ",", 3, [0, 1, 2], "c"
    )
    assert [list(each) for each in cells.values()] == [
        ["007", "12345678901234567890"],
        ['a\n"b"', ""],
        ["NA", "true"],
    ]


@pytest.mark.parametrize("kind", [int, float])
@hypothesis.settings(max_examples=300, deadline=None, derandomize=True)
@hypothesis.given(st.one_of(st.text("0123456789eE+-. ", min_size=1, max_size=25), st.floats().map(repr)))
def test_a_number_that_pyarrow_converts_is_pythons(kind, cell):
    (cells,) = arrow_text.split_block(f"{cell},x\n", ",", 2, [0], "c").values()
    if (found := plain_numbers(cells, kind, lambda _: ".")) is not None:
        assert found.tolist() == [kind(cell)]
