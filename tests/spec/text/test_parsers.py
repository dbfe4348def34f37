"""Our parsers against protobuf's own, and against damaged input."""

from google.protobuf import json_format, text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.proto import spec_pb2
from task_builder.spec.text.reading import parse_spec
from task_builder.spec.text.schema import ROOT, is_repeated
from task_builder.spec.text.spec import format_spec
from task_builder.support.diagnostics import InputError
from tests.spec.text.diagnosing import CLEAN, diagnostics_of

quick = settings(derandomize=True, deadline=None, database=None, max_examples=150)
CONFIG = text_format.Parse(CLEAN, spec_pb2.TaskConfig())


def values(field):
    return st.lists(value(field), max_size=3) if is_repeated(field) else value(field)


def value(field):
    if field.message_type:
        return messages(field.message_type)
    if field.enum_type:
        return st.sampled_from(list(field.enum_type.values_by_number))
    return {
        field.TYPE_BOOL: st.booleans(),
        field.TYPE_DOUBLE: st.floats(allow_nan=False).map(lambda value: value + 0.0),
        field.TYPE_INT32: st.integers(-(2**31), 2**31 - 1),
        field.TYPE_INT64: st.integers(-(2**63), 2**63 - 1),
        field.TYPE_STRING: st.text("ab \"'\\#{}/,:\n\t\x01é“”’\u00a0\u2028😀", max_size=8),
    }[field.type]


def messages(descriptor):
    return st.fixed_dictionaries({}, optional={field.name: values(field) for field in descriptor.fields})


configs = messages(ROOT).map(lambda fields: spec_pb2.TaskConfig(**{**fields, "use_daf": True}))
text_styles = st.fixed_dictionaries(
    dict.fromkeys(("as_utf8", "as_one_line", "pointy_brackets", "force_colon"), st.booleans())
)


def parsed(text, name):
    spec = parse_spec(text.encode(), name, ".")
    assert spec.problems == ()
    return spec.config


@quick
@given(configs, text_styles, st.booleans())
def test_what_protobuf_writes_is_read_back(config, style, snake_case):
    # A file with a control character among its first 16 is taken to be binary.
    assert parsed(" " * 16 + text_format.MessageToString(config, **style), "s.textproto") == config
    assert parsed(format_spec(config, ["a note\nmode: 1"]), "s.textproto") == config
    json = json_format.MessageToJson(config, preserving_proto_field_name=snake_case, ensure_ascii=snake_case)
    assert parsed(json, "s.json") == config


@st.composite
def damaged(draw, text):
    pieces = st.sampled_from([*"{}<>[]:,;=\"'\\#\n -+.0159eEfx", "//", "“", "\x1b", "mode", "null", ""])
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        text = text[:start] + draw(pieces) + text[start + draw(st.integers(0, 3)) :]
    return text


@settings(quick, max_examples=600)
@given(damaged(CLEAN))
def test_damaged_text_that_both_parsers_take_means_the_same_to_both(text):
    try:
        theirs = text_format.Parse(text, spec_pb2.TaskConfig())
        ours = parse_spec(text.encode(), "s", ".")
    except (text_format.ParseError, InputError, DeprecationWarning):
        return
    assert ours.problems or ours.config == theirs


@settings(quick, max_examples=400)
@given(
    st.tuples(damaged(CLEAN), st.just("s.textproto"))
    | st.tuples(damaged(json_format.MessageToJson(CONFIG)), st.just("s.json"))
    | st.tuples(st.binary(max_size=12).map(CONFIG.SerializeToString().__add__), st.just("s.binpb"))
)
def test_damage_gives_diagnostics_with_a_place_and_a_way_out(case):
    for diagnostic in diagnostics_of(*case, skip_dp_aggregator=True):
        assert diagnostic.location and diagnostic.help
        assert str(diagnostic).replace("\n", "").isprintable()


@quick
@given(configs)
def test_any_message_gives_at_most_one_error_for_a_field(config):
    found = diagnostics_of(format_spec(config))
    fields = [diagnostic.field for diagnostic in found if diagnostic.severity == "error"]
    assert len(fields) == len(set(fields))
