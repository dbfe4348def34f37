"""The ways in which a vocabulary goes wrong. test_keras3_files.py compares lookup layers with Keras 3."""

import json
import zipfile

import pytest

from task_builder.models.keras.keras3.archive import read_keras3
from task_builder.support.diagnostics import InputError
from tests.models.keras3.test_keras3_files import FIXTURES, edited, members_of


def with_asset(tmp_path, change):
    """Returns the fixture with a change to the asset of its adapted StringLookup, and that layer's name."""
    members = members_of(FIXTURES / "lookups.keras")
    lookups = json.loads(members["config.json"])["config"]["layers"]
    lookups = [layer["config"] for layer in lookups if layer["class_name"] == "StringLookup"]
    index = next(i for i, c in enumerate(lookups) if c["vocabulary"] is None and c["output_mode"] == "int")
    asset = f"assets/layers/string_lookup_{index}/vocabulary.txt"
    members[asset] = change(members[asset])
    with zipfile.ZipFile(tmp_path / "edited.keras", "w") as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(name, content)
    return tmp_path / "edited.keras", lookups[index]["name"]


def test_a_vocabulary_saved_on_windows_has_no_carriage_returns(tmp_path):
    path, name = with_asset(tmp_path, lambda asset: asset.replace(b"\n", b"\r\n"))
    assert read_keras3(path).model.get_layer(name).get_vocabulary() == ["[UNK]", "Lima", "Zürich", "Oslo"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda asset: asset.decode().encode("cp1252"), "was not saved as UTF-8"),
        (lambda asset: asset.replace(b"Lima", b"\n"), "has a token with a line break"),
        (lambda asset: None, "is not in the file"),
    ],
)
def test_an_asset_that_would_give_other_ids_is_refused(change, expected, tmp_path):
    path, name = with_asset(tmp_path, change)
    with pytest.raises(InputError, match=f"the vocabulary of the layer '{name}' {expected}"):
        read_keras3(path)


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("StringLookup", {"vocabulary": "words.txt"}, "'words.txt', outside the model"),
        ("StringLookup", {"salt": [1, 2]}, "'salt'"),
        ("StringLookup", {"sparse": True}, "'sparse'"),
        ("IntegerLookup", {"oov_method": "farmhash"}, "'oov_method'"),
        ("TextVectorization", {"ragged": True}, "'ragged'"),
        (
            "TextVectorization",
            {"split": {"class_name": "function", "config": "mine"}},
            "function as its 'split'",
        ),
    ],
)
def test_a_setting_that_keras_2_lacks_is_refused_by_name(kind, settings, expected, tmp_path):
    with pytest.raises(InputError, match=f"the layer 'odd'.*{expected}"):
        read_keras3(edited(tmp_path, "lookups", kind, name="odd", **settings))
