import hashlib
import re

import pytest
from google.protobuf import json_format, text_format

from task_builder.proto import spec_pb2
from task_builder.spec.text.reading import MAX_BYTES, parse_spec, read_spec, spec_from_message
from task_builder.spec.text.source import MAX_PROBLEMS
from task_builder.spec.text.syntax import MAX_DEPTH
from task_builder.support.diagnostics import InputError, Location, error
from tests.spec.text.diagnosing import CLEAN, diagnostics_of, edited, resolved

CONFIG = text_format.Parse(CLEAN, spec_pb2.TaskConfig())
JSON = json_format.MessageToJson(CONFIG)
BINARY = CONFIG.SerializeToString()


def curled(text):
    return re.sub(r'"([^"]*)"', r"“\1”", text)


AS_SAVED = {
    "bom.textproto": CLEAN.encode("utf-8-sig"),
    "utf16.textproto": CLEAN.encode("utf-16"),
    "utf16_big_endian.textproto": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf16_no_bom.textproto": CLEAN.encode("utf-16-le"),
    "latin1_comment.textproto": ("# Zoë’s\n" + CLEAN).encode("cp1252"),
    "shift_jis_comment.textproto": ("# 設定、\n" + CLEAN).encode("shift_jis"),
    "stray_comment.textproto": b"\xef\xbb\xbf# Zo\xeb\n" + curled(CLEAN).encode(),
    "windows.textproto": curled(CLEAN).encode("cp1252"),
    "windows.json": curled(JSON).encode("cp1252"),
    "crlf.pbtxt": CLEAN.replace("\n", "\r\n"),
    "cr.txtpb": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace("  ", "\t"),
    "hard_spaces.textproto": CLEAN.replace(" ", "\u00a0").replace("{", "\u200b{"),
    "curly.textproto": curled(CLEAN),
    "single_curly.textproto": re.sub(r'"([^"]*)"', r"‘\1’", CLEAN),
    "lower_case.textproto": edited(("TRAINING_AND_EVAL", "training_and_eval"), ("FED_AVG", '"fed-avg"')),
    "metrics.textproto": edited(("auc-roc", "AUC_ROC"), ("binary_accuracy", "binary-accuracy")),
    "numbers.textproto": edited(("1000", "1e3"), ("0.05", "5E−2"), ("0.5", ".5f"), ("50", "0x32")),
    "list.textproto": edited(
        ('metrics { name: "auc-roc" }', 'metrics: [<name: "auc" "-roc">,'),
        ('metrics { name: "binary_accuracy" }', "{name: 'binary\\137accuracy';}],"),
    ),
    "camel.json": JSON,
    "snake.JSON": json_format.MessageToJson(CONFIG, preserving_proto_field_name=True).encode("utf-16"),
    "pasted.json": curled(JSON).replace(" ", "\u00a0"),
    "null.json": JSON.replace("{", '{"labelName": null,', 1),
    "spec.binpb": BINARY,
    "spec.pb": BINARY,
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_a_spec_as_people_save_it_gives_the_same_task(name):
    resolution = resolved(AS_SAVED[name], name)
    assert resolution.task == resolved(CLEAN).task
    assert resolution.warnings == ()


def test_curly_quotes_inside_a_string_are_kept():
    assert parse_spec('label_name: "a “b” c"'.encode(), "s", ".").config.label_name == "a “b” c"


def test_a_file_gives_its_hash_and_folder(tmp_path, monkeypatch):
    (tmp_path / "s.textproto").write_text(CLEAN)
    monkeypatch.chdir(tmp_path)
    spec = read_spec("s.textproto")
    assert (spec.name, spec.folder, spec.config) == ("s.textproto", tmp_path, CONFIG)
    assert spec.sha256 == hashlib.sha256(CLEAN.encode()).hexdigest()


@pytest.mark.parametrize(("name", "reason"), [("absent", "No such file"), (".", "Is a directory")])
def test_an_unreadable_file_is_refused(tmp_path, name, reason):
    with pytest.raises(InputError, match=f"cannot read the spec: {reason}"):
        read_spec(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("s.textproto", b"#" * (MAX_BYTES + 1), "larger than the limit of 1 MiB"),
        ("s.textproto", b"a{" * (MAX_BYTES // 2), f"limit of {MAX_DEPTH} levels"),
        ("s.textproto", b"}" * 40 + b"a{" * 40, f"limit of {MAX_DEPTH} levels"),
        ("s.json", b"[" * MAX_BYTES, f"limit of {MAX_DEPTH} levels"),
        ("s.textproto", b"nonsense: 1\n" * 1000, f"stopped after {MAX_PROBLEMS} problems"),
        ("s.textproto", BINARY, "not text"),
        ("s.textproto", CLEAN.encode() + b"\0", "NUL byte"),
        ("s.textproto", 'label_name: "a #é"'.encode("cp1252"), "not UTF-8"),
        ("s.json", '{"labelName": "a #é"}'.encode("cp1252"), "not UTF-8"),
        ("s.json", CLEAN.encode().partition(b"\n")[2], "looks like text format"),
        ("s.json", b"[]", "one object"),
        ("s.json", b'{"a": [[]]}', "cannot hold a list"),
        ("s.pb", CLEAN.encode(), "looks like text"),
        ("s.pb", BINARY[:-3], "cut short"),
        ("s.yaml", b"mode: TRAINING_ONLY", "YAML"),
        *[(name, b"", "the spec is empty") for name in ("s.textproto", "s.json", "s.pb")],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_with_its_cause(name, data, message):
    with pytest.raises(InputError, match=message):
        parse_spec(data, name, ".")


def test_a_binary_message_loses_nothing_silently():
    unknown_field = b"\x32\x02\x28\x01"  # differential_privacy { 5: 1 }
    unknown_enum = b"\x32\x02\x08\x09"  # differential_privacy { type: 9 }
    wrong_type = b"\x3a\x01x"  # use_daf: "x"
    found = diagnostics_of(BINARY + unknown_field + unknown_enum + wrong_type, "s.binpb")
    assert sorted(diagnostic.message for diagnostic in found) == [
        "differential_privacy has no field number 5",
        "differential_privacy.type is 9, which is not one of its values",
        "use_daf is encoded as the wrong type",
    ]


def test_a_message_is_copied():
    config = spec_pb2.TaskConfig(population_name="before")
    spec = spec_from_message(config)
    config.population_name = "after"
    assert spec.config.population_name == "before"


@pytest.mark.parametrize(
    ("field", "place"),
    [
        ("differential_privacy.clip_norm", "s:26:3"),
        ("differential_privacy.noise_multiplier", "s:25:1"),
        ("federated_learning.learning_process.metrics[1].name", "s:18:15"),
        ("federated_learning.learning_process.metrics[1].parameter", "s:18:5"),
        ("label_name", "s"),
        ("", "None"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_diagnostic_is_put_at_its_field_or_the_nearest_block(field, place, newline):
    spec = parse_spec(CLEAN.replace("\n", newline).encode(), "s", ".")
    assert str(spec.locate(error("wrong", field=field)).location) == place


def test_a_located_diagnostic_keeps_its_place():
    diagnostic = error("wrong", field="model.path", location=Location("model.keras"))
    assert parse_spec(CLEAN.encode(), "s", ".").locate(diagnostic) == diagnostic


def test_the_file_cannot_steer_the_terminal():
    text = edited(("clip_norm: 0.5", "clip\x1b[2J: 1\n clip_norm: \u202e\x9b  # \x1b]0;title\x07"))
    printed = "".join(map(str, diagnostics_of(text, "a\x1b.textproto")))
    assert "\\x1b" in printed
    assert printed.replace("\n", "").isprintable()
