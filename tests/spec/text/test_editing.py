import pathlib

import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder import InputError, TaskConfig
from task_builder.spec.text.editing import changed_config, edited
from task_builder.spec.text.reading import parse_spec, read_spec
from task_builder.spec.text.writing import SpecOutput

HERE = pathlib.Path.cwd()
SEPARATION = "policies.min_separation_policy.minimum_separation"
RATE = "federated_learning.learning_process.client_learning_rate"
TEXT = """\
# My task.
population_name: "p"
model { path: "models/m.keras" }  # Trained in May.
policies {
  # Rounds.
  model_release_policy { num_max_training_rounds: 5 }
}
differential_privacy {
  type: BLT  # For now.
  noise_multiplier: 2
  earlier_tasks: "a"
  earlier_tasks: ["/b", "~/c"]
}
"""


def spec_of(text, name="spec.textproto"):
    spec = parse_spec(text if isinstance(text, bytes) else text.encode(), name, HERE)
    assert not spec.problems
    return spec


def write_spec(source, changes, destination, note=""):
    SpecOutput.claim(destination, read_spec(source), source, "plan").write(changes, note)


def test_only_the_changed_fields_move():
    changes = {
        SEPARATION: 7,
        RATE: 0.25,
        "differential_privacy.type": "AUTO",
        "differential_privacy.noise_multiplier": None,
    }
    expected = (
        TEXT.replace("BLT", "AUTO")
        .replace("  noise_multiplier: 2\n", "")
        .replace("policies {\n", "policies {\n  min_separation_policy { minimum_separation: 7 }\n")
    )
    last = "federated_learning { learning_process { client_learning_rate: 0.25 } }\n"
    assert (
        edited(spec_of(TEXT), changes, HERE / "new.textproto", "A note.").decode()
        == f"# A note.\n{expected}{last}"
    )


def test_the_same_edit_again_changes_nothing():
    once = edited(spec_of(TEXT), {SEPARATION: 7}, HERE / "new.textproto", "A note.")
    assert edited(spec_of(once), {SEPARATION: 7}, HERE / "new.textproto", "A note.") == once


_GAPS = st.sampled_from([" ", "\n", "\r\n", "\n\n  ", "  # { type: 'x\n", "\t"])
_FIELDS = {
    "policies": {"min_separation_policy": {"minimumSeparation": "3", "current_index": "1"}},
    "model": {"path": "\"it's\" ' #}'", "loss": "“mse”"},
    "federated_learning": {
        "learning_process": {"metrics": '[{name: "a"}, {name: "b"}]', "client_learning_rate": "1e-2f"}
    },
    "differential_privacy": {"type": "BLT", "blt_decays": "[0.5, 0.25]", "clip_norm": "1"},
}
_CHANGES = {
    SEPARATION: st.none() | st.integers(1, 10**9),
    RATE: st.floats(1e-9, 1e9),
    "model.path": st.text('aé "\\#{', min_size=1),
    "differential_privacy.type": st.sampled_from([None, "AUTO"]),
    "differential_privacy.blt_decays": st.none() | st.just([0.125]),
}


@st.composite
def _layouts(draw, fields=_FIELDS):
    text = ""
    for name in draw(st.lists(st.sampled_from(list(fields)), unique=True)):
        value = fields[name]
        if isinstance(value, dict):
            opening, closing = draw(st.sampled_from([("{", "}"), (": {", "}"), ("<", ">")]))
            text += f"{name}{draw(_GAPS)}{opening}{draw(_GAPS)}{draw(_layouts(value))}{closing}"
        else:
            text += f"{name}:{draw(st.sampled_from(['', ' ']))}{value}"
        text += draw(st.sampled_from(["", ",", " ;"])) + draw(_GAPS)
    return text


@settings(derandomize=True, deadline=None, max_examples=300)
@given(text=_layouts(), changes=st.fixed_dictionaries({}, optional=_CHANGES))
def test_the_text_reads_back_as_the_changed_message_with_every_comment(text, changes):
    spec = spec_of(f'population_name: "p"\n{text}')
    written = edited(spec, changes, HERE / "new.textproto", "").decode()
    assert spec_of(written).config == changed_config(spec.config, changes)
    assert written.count("# { type: 'x") == text.count("# { type: 'x")


@pytest.mark.parametrize("name", ["new.textproto", "new.json", "new.binpb"])
def test_a_copy_in_another_folder_and_format_finds_the_same_files(tmp_path, name):
    (tmp_path / "spec.textproto").write_text(TEXT)
    write_spec(tmp_path / "spec.textproto", {SEPARATION: 7}, tmp_path / "out" / name)
    expected = TEXT.replace('"models', '"../models').replace('"a"', '"../a"')
    config = text_format.Parse(expected, TaskConfig())
    config.policies.min_separation_policy.minimum_separation = 7
    assert read_spec(tmp_path / "out" / name).config == config


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [("utf_8", ""), ("utf_8", "\ufeff"), ("utf_16_le", "\ufeff"), ("utf_16_be", "\ufeff"), ("cp1252", "")],
)
def test_a_rewrite_keeps_the_encoding_and_the_line_endings(tmp_path, encoding, mark, newline):
    def stored(text):
        return (mark + text.replace("\n", newline)).encode(encoding, "backslashreplace")

    text, path = TEXT.replace("models/", "modèles/").replace("May", "août"), tmp_path / "spec.textproto"
    path.write_bytes(stored(text))
    write_spec(path, {"differential_privacy.type": "AUTO"}, path, "No ε.")
    assert path.read_bytes() == stored("# No ε.\n" + text.replace("BLT", "AUTO"))
    for _ in range(2):  # The copy is known as one, and is replaced.
        write_spec(path, {"population_name": "Жук"}, tmp_path / "copy.textproto")
    assert read_spec(tmp_path / "copy.textproto").config.population_name == "Жук"


def test_a_comment_in_another_encoding_keeps_its_bytes(tmp_path):
    comment, path = "# Привет\n".encode("cp1251"), tmp_path / "spec.textproto"
    path.write_bytes(comment + TEXT.encode())
    for destination in (tmp_path / "copy", tmp_path / "copy", path):
        write_spec(path, {SEPARATION: 7}, destination)
        assert comment in destination.read_bytes()


def test_a_spec_that_was_edited_after_it_was_read_is_kept(tmp_path):
    (path := tmp_path / "spec.textproto").write_text(TEXT)
    spec = read_spec(path)
    path.write_text(TEXT + "# Mine.")
    with pytest.raises(InputError, match="has changed since it was read"):
        SpecOutput.claim(path, spec, path, "tune")


def test_what_is_no_spec_is_not_replaced(tmp_path):
    (source := tmp_path / "spec").write_text(TEXT)
    (path := tmp_path / "file").write_text("x,y\n1,2\n")
    for refused in (path, tmp_path, path / "below", tmp_path / "spec.yaml"):
        with pytest.raises(InputError, match="--output"):
            write_spec(source, {}, refused)
    assert sorted(each.read_text() for each in tmp_path.iterdir()) == [TEXT, "x,y\n1,2\n"]
