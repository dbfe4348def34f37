"""`init --data`, and the check that a spec's data block fits its model."""

import functools

import pytest
import tensorflow as tf

from task_builder.api.starter.given_model import data_lines, try_reading
from task_builder.api.starter.table import DataRequest
from task_builder.models.data_fit import check_data_fit
from task_builder.models.loading import load_model
from task_builder.runtime.data_settings import DataSettings
from task_builder.spec.resolve.data import data_settings
from task_builder.spec.task import ModelSettings
from task_builder.spec.text.reading import parse_spec
from task_builder.support.diagnostics import InputError
from tests.runtime.data.writers import WRITERS

SPARSE, ONE_HOT = "sparse_categorical_crossentropy", "categorical_crossentropy"


@functools.cache
def model(loss=SPARSE, outputs=3, named=False):
    inputs = {name: tf.keras.Input([1], name=name) for name in "ab"} if named else tf.keras.Input([2])
    joined = tf.keras.layers.concatenate(list(inputs.values())) if named else inputs
    keras_model = tf.keras.Model(inputs, tf.keras.layers.Dense(outputs)(joined))
    return load_model(keras_model, ModelSettings(None, loss, "entropy" in loss or None, "label" * named))


def proposed(fitted, path, **flags):
    """The settings, and the warnings."""
    request = DataRequest(path, **{"is_public": True, **flags})
    lines = data_lines(fitted, request)
    text = "\n".join(["model {", *lines.by_output.get("", ()), "}", lines.block])
    spec = parse_spec(text.encode(), "spec.textproto", ".")
    assert not spec.problems
    return data_settings(spec.config), [each.message for each in try_reading(fitted, request, text)]


@pytest.mark.parametrize("kind", ["csv", "parquet", "json_lines"])
@pytest.mark.parametrize("loss", [SPARSE, ONE_HOT])
def test_a_table_is_described(tmp_path, kind, loss):
    odd = 'width "$1" \\ #é'
    rows = [
        {
            "No": i + 1,
            "pet": pet,
            "User ID": f"u{i % 4}",
            odd: i / 2,
            "age": 7 if i else None,
            "note": f"n{i}",
        }
        for i, pet in enumerate(["hen", "Cat", 'd"og', "cat"] * 3)
    ]
    WRITERS[kind](tmp_path / "data", rows)
    assert proposed(model(loss), tmp_path / "data") == (
        DataSettings(
            label_column="pet",
            client_column="User ID",
            input_columns=(odd, "age"),
            ignore_columns=("No", "note"),
            fill_missing={"age": "7"},
            class_names=("Cat", 'd"og', "hen"),
        ),
        [],
    )


@pytest.mark.parametrize(
    ("arguments", "content", "expected"),
    [
        ((), "Survey\n\nx0;x1;n;y\n0,5;1;2;0\n1;2;2;2", {"label_column": "y", "ignore_columns": ("n",)}),
        ((), "x0,x1,grade\n1,2,10\n1,2,9\n1,2,1", {"label_column": "grade", "class_names": ("1", "9", "10")}),
        (("binary_crossentropy", 1), "x0,x1,ok\n1,2,true\n1,2,false", {"label_column": "ok"}),
        (("mean_squared_error", 1), "x0,x1,price\n1,2,5\n1,2,7", {"label_column": "price"}),
        ((ONE_HOT,), "x0,x1,y0,y1,y2\n1,2,0,1,0", {}),
        ((SPARSE, 3, True), "b,c,A,kind\n1,2,3,0", {"label_column": "kind", "ignore_columns": ("c",)}),
    ],
)
def test_labels_and_named_inputs(tmp_path, arguments, content, expected):
    (tmp_path / "data").write_text(content)
    assert proposed(model(*arguments), tmp_path / "data") == (DataSettings(**expected), [])


@pytest.mark.parametrize("kind", ["csv_folder", "npz", "leaf", "hdf5", "sqlite"])
def test_class_names_are_gathered_from_every_client(tmp_path, kind):
    WRITERS[kind](
        tmp_path / "data", [{"client": pet, "x": [1.0, 2.0], "y": pet} for pet in ("hen", "cat", "dog")]
    )
    settings, warnings = proposed(model(), tmp_path / "data")
    assert (settings.class_names, warnings) == (("cat", "dog", "hen"), [])


def test_class_names_read_in_a_guessed_code_page_draw_a_warning(tmp_path):
    (tmp_path / "data").write_text("x0,x1,y\n1,2,кот\n1,2,ёж", encoding="cp1251")
    (warning,) = proposed(model(), tmp_path / "data")[1]
    assert "read as cp1252, which gives 'êîò'" in warning
    settings, warnings = proposed(model(), tmp_path / "data", encoding="cp1251")
    assert (settings.class_names, warnings) == (("кот", "ёж"), [])


def test_a_column_with_more_values_than_classes_is_not_copied_into_the_spec(tmp_path):
    (tmp_path / "data").write_text("x0,x1,name\n" + "".join(f"1,2,{name}\n" for name in "abcd"))
    settings, (warning,) = proposed(model(), tmp_path / "data")
    assert settings.class_names == () and "'a' is not a number" in warning


def test_a_sites_patients_are_neither_clients_nor_an_input(tmp_path):
    (tmp_path / "north.csv").write_text("patient_id,a,b,y\n17,1,2,0")
    expected = DataSettings(label_column="y", input_columns=("a", "b"), ignore_columns=("patient_id",))
    assert proposed(model(), tmp_path) == (expected, [])


def test_flags_replace_guesses_and_what_does_not_fit_is_said(tmp_path):
    (tmp_path / "data").write_text("town,kind,a,b,c\nÈze,2,1,2,3", encoding="cp850")
    settings, (warning,) = proposed(
        model(), tmp_path / "data", label_column="Kind", client_column="town", encoding="cp850"
    )
    assert settings == DataSettings(label_column="kind", client_column="town")
    assert "does not fit the data yet" in warning and "takes 2 values, but there are 3" in warning
    with pytest.raises(InputError, match=r"no column 'sort'.*correct --label_column"):
        proposed(model(), tmp_path / "data", label_column="sort")


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ((), {"class_names": tuple("abcd")}, "has 4 names, but the model's output tells 3"),
        ((ONE_HOT,), {"class_names": tuple("ab")}, "has 2 names"),
        ((), {"input_columns": tuple("abc")}, "names 3 columns, but the model's input takes 2"),
        ((SPARSE, 3, True), {"input_columns": tuple("ab")}, "is for a model with one input"),
        ((SPARSE, 3, True), {"ignore_columns": ("a",)}, "one of the model's inputs"),
    ],
)
def test_settings_that_do_not_fit_the_model(arguments, settings, message):
    with pytest.raises(InputError, match=message):
        check_data_fit(model(*arguments), DataSettings(**settings))


def test_fewer_names_than_outputs_is_a_warning_and_one_output_has_two():
    two = DataSettings(class_names=("no", "yes"))
    assert [each.field for each in check_data_fit(model(), two)] == ["model.class_names"]
    assert check_data_fit(model("binary_crossentropy", 1), two) == []
