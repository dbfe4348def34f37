"""The spec's data block, and what is said when a table needs one or looks like an accident."""

import re

import pytest
import tensorflow as tf
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder import TaskConfig
from task_builder.runtime.data import DataError, DataSettings, Split, open_clients, read_examples
from task_builder.runtime.schema import ExampleSchema, Feature
from task_builder.runtime.text_encoding import guess_encoding
from task_builder.spec.resolve.data import data_settings
from tests.runtime.data.samples import SCHEMA, contents, parsed

TOWNS = ExampleSchema((Feature("town", "string", ()),), Feature("y", "int32", ()))
PETS = 'model { class_names: ["cat", "Dog", "None"] }'


def stated(text):
    return data_settings(text_format.Merge(text, TaskConfig()))


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "data.csv"

    return save


@pytest.mark.parametrize(
    ("content", "spec", "x", "y"),
    [
        ("x,y,kind\n1,2,0", 'data { label_column: "Kind" }', [[1, 2]], [0]),
        ("a,age,b,y\n1,9,2,0", 'data { ignore_columns: "age" }', [[1, 2]], [0]),
        ("a,user,b,y\n1,9,2,0", 'data { client_column: "user" }', [[1, 2]], [0]),
        ("a,id,b,y\n1,9,2,0", "", [[1, 2]], [0]),
        ("a,id,b,y\n1,9,2,0", 'data { input_columns: ["id", "a"] }', [[9, 1]], [0]),
        ("a,b,y\n1,2, DOG \n1,2,None\n1,2,0", PETS, [[1, 2]] * 3, [1, 2, 0]),
        ("a,b,y\n1,2,4\n1,2,2.0", 'model { class_names: ["2", "4"] }', [[1, 2]] * 2, [1, 0]),
        (
            "a,b,y\n1,2,None\n1,2,?",
            PETS + 'data { fill_missing { column: "y" value: "dog" } }',
            [[1, 2]] * 2,
            [2, 1],
        ),
        (
            "a;b;y\n0,5;NA;0\n1;2,5;1",
            'data { fill_missing { column: "B" value: "1.125" } }',
            [[0.5, 1.125], [1, 2.5]],
            [0, 1],
        ),
        ('"a"\t"b"\t"y"\n"7"\t1\t2\t0\n"3"\t3\t4\t1', "", [[1, 2], [3, 4]], [0, 1]),
        ('\ufeff"a","b","y"\n1,2,0\n\ufeff"a","b","y"\n3,4,1', "", [[1, 2], [3, 4]], [0, 1]),
    ],
)
def test_a_table_is_read_as_the_spec_says(saved, content, spec, x, y):
    assert parsed(read_examples(saved(content), SCHEMA, settings=stated(spec))) == {"x": x, "y": y}


def test_a_class_becomes_a_one_hot_row_where_the_loss_takes_that(saved):
    schema = ExampleSchema(SCHEMA.inputs, Feature("y", "float32", (3,)))
    for content in ("a,b,y\n1,2,dog\n1,2,cat", "a,b,y0,y1,y2\n1,2,0,1,0\n1,2,1,0,0"):
        examples = read_examples(saved(content), schema, settings=stated(PETS))
        assert parsed(examples, schema)["y"] == [[0, 1, 0], [1, 0, 0]]


def test_the_flag_replaces_the_specs_client_column_which_stays_no_input(saved):
    path, spec = saved("user,site,a,b,y\n7,north,1,2,0"), stated('data { client_column: "user" }')
    assert contents(open_clients(path, SCHEMA, settings=spec, client_column="site")) == {
        "north": {"x": [[1, 2]], "y": [0]}
    }


@pytest.mark.parametrize(
    ("content", "x", "y"),
    [
        ('a,"my ""b""\\\n(é)",y\n1,,0', [[1, 0]], [0]),
        ('a,b,y\n1,2,"say ""b"""\n1,2,a\\', [[1, 2]] * 2, [1, 0]),
        ("a,b,y\n1,2,👩\u200d💻\n1,2,b", [[1, 2]] * 2, [1, 0]),
        ("index,a,y\n5,1,0", [[5, 1]], [0]),
        ("x,y,label\n1,2,0", [[1, 2]], [0]),
    ],
)
def test_the_line_that_a_refusal_quotes_puts_it_right(saved, content, x, y):
    with pytest.raises(DataError) as refusal:
        read_examples(saved(content), SCHEMA)
    line = re.search(r"add (.* }) to the spec", str(refusal.value))[1]
    assert parsed(read_examples(saved(content), SCHEMA, settings=stated(line))) == {"x": x, "y": y}


@pytest.mark.parametrize(
    ("content", "spec", "message"),
    [
        ("a,b,y\n1,2,hen", PETS, "'hen' is not among the spec's class names, 'cat', 'Dog', 'None'"),
        ("a,b,y\n1,2,3", PETS, "'3' is not among"),
        ("a,b,y\n1,2,0", 'model { class_names: ["1", "2"] }', "'0' is not among"),
        ("a,b,y\n1,2,0", 'data { label_column: "kind" }', "no column 'kind' among 'a', 'b', 'y'"),
        ("a,b,y\n1,2,0", 'data { input_columns: "a" }', "takes 2 values, but data.input_columns names 1"),
        ("a,b,y\n,,0", 'data { fill_missing { column: "a" value: "0" } }', "('b'): the value '' is missing"),
        (
            "a,b,y\n,2,0",
            'data { fill_missing { column: "a" value: "mean" } }',
            "value 'mean' for 'a' is not a number",
        ),
        ("x0,x2,y\n1,2,0\n", 'data { ignore_columns: "x2" }', "takes 2 values, but there are 1"),
        ("a,b,y\n1,1,5,0\n2,2,5,1", "", "row 2 has 4 cells"),
        ("a;b;y;\n1;1;5;0\n2;2;5;1", "", "row 2 has 4 cells"),
        ("0.5,1,0,7\n1.5,2,1,7", "", "the file has no header"),
        ("400,410,kind\n1.5,2,1", "", "the file has no header"),
        ("0,1,kind\n1.5,2,1", "", "there is no column 'y' among '0', '1', 'kind'"),
    ],
)
def test_refusals(saved, content, spec, message):
    with pytest.raises(DataError, match=re.escape(message)):
        read_examples(saved(content), SCHEMA, settings=stated(spec))


@pytest.mark.parametrize(("header", "gap"), [("n,x0,x1", "x2"), ("x0,x1,x3", "x2"), ("x_1,x_3,x_4", "x2")])
def test_a_gap_in_numbered_columns_is_not_filled_by_another(saved, header, gap):
    schema = ExampleSchema((Feature("x", "float32", (3,)),), SCHEMA.label)
    with pytest.raises(DataError, match=f"{gap} is missing"):
        read_examples(saved(f"{header},y\n1,2,3,0"), schema)


def with_ids(*ids):
    return "client,a,b,y\n" + "".join(f"{each},1,2,0\n" for each in ids)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_ids("al", "NA", "#N/A"), "ids '#N/A', 'NA' may stand for a missing value"),
        (with_ids("007", "7.0", "70"), "different clients: '007' and '7.0';"),
        (with_ids("Al", "al"), "'Al' and 'al'"),
        (with_ids("zoë", "zoe\u0308"), r"'zoe\u0308' and 'zo\xeb'"),
        (with_ids("North", "Total North"), "looks like a subtotal"),
        (
            with_ids("al", "al Total"),
            "row 3, column 1 ('client'): the value 'al Total' looks like a subtotal",
        ),
        ("a,b,y,client\n1,2,0,Subtotal:", "looks like a subtotal"),
        ("client,X,a,y\n" + "".join(f"al,{i + 1},5,0\n" for i in range(9)), 'ignore_columns: ["X"]'),
        ("client,f2,f1,y\nal,1,2,0", "their numbers have a gap or another order"),
        ("client\ta\tb\ty\nal\t52.000\t2\t0", "could mark thousands ('52.000' in row 2)"),
        ("client\ta\tb\ty\n1\tal\t1\t2\t0", "its first is left out as the row's name"),
    ],
)
def test_what_may_be_an_accident_draws_a_warning(saved, content, message):
    (warning,) = open_clients(saved(content), SCHEMA).findings.warnings.values()
    assert message in warning


@pytest.mark.parametrize(
    "content",
    [
        with_ids("1", "10", "100", "1.5", "Totally", "Total Care", "subtotaller"),
        "client,a,b,y\nal,52.000,2,0",
        "client\ta\tb\ty\nal\t52.000\t2\t0\nal\t0.5\t2\t0",
        "client,x0,x1,y,note\nal,1,2,0,Zoë".encode("cp1252"),
        "client,x0,x1,y,note\nal,1,2,0,Zoë\n".encode() + "al,1,2,0,設定、".encode("shift_jis"),
    ],
)
def test_what_is_in_order_draws_none(saved, content):
    assert open_clients(saved(content), SCHEMA).findings.warnings == {}


def test_pooled_data_and_a_sites_are_warned_of_too(saved):
    path, told = saved(with_ids("al", "al Total")), []
    assert list(open_clients(path, SCHEMA, split=Split(1)).findings.warnings) == ["totals"]
    read_examples(path, SCHEMA, settings=DataSettings(ignore_columns=("aeg",)), warn=told.append)
    assert len(told) == 2
    assert "no 'aeg' to ignore" in told[0] and "subtotal" in told[1]


@pytest.mark.parametrize(
    ("town", "message"), [("", "read as empty text"), ("Zu\u0308rich", "accents"), ("Ｌｙｏｎ", "full-width")]
)
def test_text_is_kept_as_it_is_with_a_warning_if_it_is_unusual(saved, town, message):
    told = []
    assert parsed(read_examples(saved(f"town,y\n{town},0"), TOWNS, warn=told.append), TOWNS)["town"] == [
        town.encode()
    ]
    assert len(told) == 1 and message in told[0]


def test_only_empty_text_is_filled(saved):
    spec = stated('data { fill_missing { column: "town" value: "unknown" } }')
    assert parsed(read_examples(saved("town,y\n,0\nNA,0"), TOWNS, settings=spec), TOWNS)["town"] == [
        b"unknown",
        b"NA",
    ]


@pytest.mark.parametrize("form", ["town,y\n{},0", '{{"town": "{}", "y": 0}}'])
def test_a_code_page_is_warned_of_until_it_is_stated(saved, form):
    path, told = saved(form.format("Москва").encode("cp1251")), []
    read_examples(path, TOWNS, warn=told.append)
    examples = read_examples(path, TOWNS, encoding="cp1251", warn=told.append)
    assert parsed(examples, TOWNS)["town"] == ["Москва".encode()]
    assert len(told) == 1 and "read as cp1252, which gives 'Ìîñêâà'" in told[0]
    for encoding, message in {
        "utf-8": "is not utf-8 text",
        "klingon": "no text encoding",
        "hex": "no text",
    }.items():
        with pytest.raises(DataError, match=message):
            read_examples(path, TOWNS, encoding=encoding)


@pytest.mark.parametrize("rows_between", [0, 30_000])
def test_the_encoding_may_show_late_and_two_are_refused(saved, rows_between):
    plain = b"Lyon,0\n" * rows_between
    examples = read_examples(saved(b"town,y\n" + plain + "Zürich,1".encode("cp1252")), TOWNS)
    assert parsed(examples[-1:], TOWNS)["town"] == ["Zürich".encode()]
    for first in ("utf-8", "utf-8-sig"):
        with pytest.raises(DataError, match="mixes two encodings"):
            read_examples(
                saved("town,y\nZürich,1\n".encode(first) + plain + "Zürich,1".encode("cp1252")), TOWNS
            )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("shift", range(4))
def test_a_sample_that_would_end_inside_a_character(saved, encoding, shift):
    town = "a" * shift + "😀中" * 15_000
    examples = read_examples(saved(f"town,y\n{town},0\n".encode(encoding)), TOWNS)
    assert parsed(examples, TOWNS)["town"] == [town.encode()]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.binary())
def test_unicode_is_never_taken_for_a_code_page_and_any_bytes_get_a_guess(text, encoding, junk):
    text = text.replace("\0", "").lstrip("\ufeff")
    assert text.encode(encoding).decode(guess_encoding(text.encode(encoding))).lstrip("\ufeff") == text
    assert isinstance(junk.decode(guess_encoding(junk)), str)


HEADS = ExampleSchema(
    SCHEMA.inputs,
    Feature("kind", "int64", ()),
    (Feature("price", "float32", ()),),
    Feature("w", "float32", (), 0),
)
ANIMALS = 'model { outputs { name: "kind"  label_column: "animal"  class_names: ["cat", "dog"] } }'


def test_each_output_has_its_column_and_classes_and_the_weight_is_no_input(saved, tmp_path):
    stated(ANIMALS).save(tmp_path)
    path = saved("Price,a,w,b,Animal\n9.5,1,0.5,2,dog")
    (example,) = read_examples(path, HEADS, settings=DataSettings.load(tmp_path))
    found = tf.train.Example.FromString(example).features.feature
    values = {each.name: list(getattr(found[each.name], each.stored_as).value) for each in HEADS.features}
    assert values == {"x": [1, 2], "kind": [1], "price": [9.5], "w": [0.5]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("price,a,w,b,animal\n9,1,-1,2,dog", "is below 0, the least that 'w' may be"),
        ("price,a,b,animal\n9,1,2,dog", "correct data.weight_column"),
        ("cost,a,w,b,animal\n9,1,1,2,dog", 'outputs { name: "price" label_column: "NAME" }'),
        ("price,a,w,b,pet\n9,1,1,2,dog", "correct model.outputs[0].label_column"),
    ],
)
def test_a_label_or_weight_that_is_amiss_is_named(saved, content, message):
    with pytest.raises(DataError, match=re.escape(message)):
        read_examples(saved(content), HEADS, settings=stated(ANIMALS))


@pytest.mark.parametrize(("spec", "count"), [("", 1), ('data { ignore_columns: "sample_weight" }', 0)])
def test_weights_that_the_spec_does_not_name_are_warned_of(saved, spec, count):
    warnings = []
    read_examples(
        saved("x0,x1,y,Sample Weight\n1,2,0,3"), SCHEMA, settings=stated(spec), warn=warnings.append
    )
    assert (
        sum('data { weight_column: "Sample Weight" }' in each for each in warnings) == len(warnings) == count
    )
