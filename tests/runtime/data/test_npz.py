import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from task_builder.runtime.data import DataError, encode_examples, open_clients, read_examples
from task_builder.runtime.schema import ExampleSchema, Feature
from tests.runtime.data.samples import CLIENT, EXPECTED, SCHEMA, X, Y, contents, parsed

IMAGES = ExampleSchema((Feature("x", "float32", (2, 3, 1)),), Feature("y", "string", (1,)))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_clients(tmp_path, save):
    save(tmp_path / "d.npz", X=X.astype(">f8"), label=Y[:, None] * 1.0, site=CLIENT, unused=[{}])
    assert contents(open_clients(tmp_path / "d.npz", SCHEMA, client_column="site")) == EXPECTED


@pytest.mark.parametrize("order", "CF")
def test_arrays_longer_than_a_chunk(tmp_path, order):
    x = np.arange(2500 * 6, dtype=np.int16).reshape(2500, 2, 3)
    np.savez_compressed(tmp_path / "d.npz", x=np.asarray(x, order=order), y=["é"] * 2500)
    found = parsed(read_examples(tmp_path / "d.npz", IMAGES), IMAGES)
    assert found == {"x": x[..., None].tolist(), "y": [["é".encode()]] * 2500}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X * [1, np.nan]}, "x[0, 1]: the value nan is missing"),
        ({"x": np.where(X > 9, 2e40, [[0.0]])}, "x[1, 1]: the value 2e+40 is outside"),
        ({"x": np.full((3, 2), "a")}, "x[0, 0]: the value 'a' is not a number"),
        ({"x": X[:, :1]}, "has shape (1,), but the model takes (2,)"),
        ({"y": Y / 2}, "y[0]: the value 0.5 is not a whole number"),
        ({"y": Y + 2**31 - 2}, "y[2]: the value 2147483648 is outside"),
        ({"y": Y[:2]}, "'x' has 3, 'y' has 2"),
        ({"y": 1}, "has no rows"),
        ({"y": None}, "no array 'y' among 'x', 'client'"),
        ({"client": None}, "no array 'client'"),
        ({"client": np.array(CLIENT, object)}, "Python objects"),
        ({"client": [1, np.nan, 2]}, "client[1]: the value nan is missing"),
        ({"client": X}, "must be one id"),
    ],
)
def test_refusals(tmp_path, change, message):
    arrays = {"x": X, "y": Y, "client": CLIENT, **change}
    np.savez(tmp_path / "d.npz", **{name: array for name, array in arrays.items() if array is not None})
    with pytest.raises(DataError, match=r"d\.npz: .*" + re.escape(message)):
        open_clients(tmp_path / "d.npz", SCHEMA)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_archive_is_never_misread(tmp_path, save):
    path = tmp_path / "d.npz"
    save(path, x=X, y=Y)
    whole, expected = path.read_bytes(), read_examples(path, SCHEMA)
    for place in range(len(whole)):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            try:
                assert read_examples(path, SCHEMA) == expected
            except DataError as problem:
                assert "d.npz" in str(problem)


def test_axes_in_another_order_are_refused_but_flat_rows_are_not():
    with pytest.raises(DataError, match="has shape"):
        encode_examples(IMAGES, {"x": np.zeros((1, 3, 2)), "y": ["a"]})
    assert len(encode_examples(IMAGES, {"x": np.zeros((1, 6)), "y": ["a"]})) == 1


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.data(), st.sampled_from(["float32", "int64", "int8", "uint8", "bool"]), st.binary())
def test_encoding_round_trip(data, dtype, text):
    shapes = numpy_strategies.array_shapes(max_dims=3, max_side=7)
    elements = {"allow_nan": False, "allow_infinity": False} if dtype == "float32" else None
    array = data.draw(numpy_strategies.arrays(dtype, shapes, elements=elements))
    schema = ExampleSchema((Feature("a", dtype, array.shape[1:]),), Feature("b", "string", ()))
    examples = encode_examples(schema, {"a": array, "b": [text] * len(array)})
    assert parsed(examples, schema) == {"a": array.tolist(), "b": [text] * len(array)}
