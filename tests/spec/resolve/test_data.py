import pytest

from task_builder.runtime.data_settings import DataSettings
from task_builder.spec.text.spec import format_spec
from task_builder.support.diagnostics import Severity
from tests.spec.text.diagnosing import CLEAN, diagnostics_of, resolved

BASE = "".join(line for line in CLEAN.splitlines(keepends=True) if not line.startswith("model {"))
WHOLE = """
model { class_names: ["stays", "déménage"] }
data {
  label_column: "churn"  client_column: "user"  input_columns: ["b", "a"]  ignore_columns: ["id", "user"]
  fill_missing { column: "a"  value: "0" }  fill_missing { column: "b"  value: "" }
}
"""
SETTINGS = DataSettings(
    label_column="churn",
    client_column="user",
    input_columns=("b", "a"),
    ignore_columns=("id", "user"),
    fill_missing={"a": "0", "b": ""},
    class_names=("stays", "déménage"),
)


def test_the_settings_survive_the_resolved_spec_and_a_jobs_file(tmp_path):
    resolution = resolved(BASE + WHOLE)
    assert (resolution.task.data, resolution.warnings) == (SETTINGS, ())
    assert resolved(format_spec(resolution.config)).task.data == SETTINGS
    SETTINGS.save(tmp_path)
    assert DataSettings.load(tmp_path) == SETTINGS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('model { class_names: ["Cat", "cat "] }', 'model.class_names has "cat" twice'),
        ('model { class_names: ["a", " "] }', "model.class_names has an empty name"),
        ('model { class_names: "a, b" }', "model.class_names has one name"),
        ('data { fill_missing { column: "a" } }', "data.fill_missing[0].value is missing"),
        ('data { fill_missing { value: "0" } }', "data.fill_missing[0].column is missing"),
        ('data { fill_missing: [{column: "a" value: "0"}, {column: "a" value: "1"}] }', 'has "a" twice'),
        ('data { label_column: "a" client_column: "a" }', "also the label_column"),
        ('data { label_column: "a" ignore_columns: "a" }', "also the label_column"),
        ('data { label_column: "a" input_columns: "a" }', "also the label_column"),
        ('data { client_column: "a" input_columns: "b" ignore_columns: "b" }', "also in input_columns"),
    ],
)
def test_contradictions_are_errors(text, message):
    (found,) = diagnostics_of(BASE + text)
    assert message in found.message and found.severity is Severity.ERROR and found.location.line


def test_a_string_read_in_a_code_page_is_shown():
    resolution = resolved((BASE + WHOLE).encode("cp1252"))
    (found,) = resolution.warnings
    assert resolution.task.data == SETTINGS
    assert 'has "déménage": the spec is not Unicode, so it was read as cp1252' in found.message


def test_strings_in_two_encodings_are_refused():
    (found,) = diagnostics_of((BASE + WHOLE).encode() + 'label_name: "é"'.encode("cp1252"))[:1]
    assert "mixes two encodings" in found.message and found.severity is Severity.ERROR
