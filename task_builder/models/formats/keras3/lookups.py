"""The vocabulary of a Keras 3 lookup layer: a given one is in the configuration, and an adapted one is an asset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from task_builder.diagnostics import InputError, error
from task_builder.models.failures import custom_code_refusal

IDF_WEIGHTS = "vars/idf_weights"
# Under the layer's folder. TextVectorization writes both, and reads both.
ASSETS = ("vocabulary.txt", "_lookup_layer/vocabulary.txt")

_AS_A_LIST = "make the layer with vocabulary=layer.get_vocabulary(), which Keras saves as a list"


def vocabulary_options(
    kind: str, config: Mapping[str, Any], asset: bytes | None, idf_weights: np.ndarray | None
) -> dict[str, Any]:
    """Returns the arguments that give the Keras 2 layer the same vocabulary."""
    name, vocabulary = config["name"], config.get("vocabulary")
    for key in ("standardize", "split"):
        if isinstance(config.get(key), dict):
            raise custom_code_refusal(name, f"has a function as its {key!r}")
    if isinstance(vocabulary, str):
        raise _refusal(name, f"is in the file {vocabulary!r}, outside the model", _AS_A_LIST)
    if vocabulary is not None:
        return {"vocabulary": list(vocabulary), "idf_weights": config.get("idf_weights")}
    if asset is None:
        raise _refusal(name, "is not in the file", "copy or save the model again")
    tokens = _lines(name, asset)
    if config.get("vocabulary_size") not in (None, len(tokens)):
        raise _refusal(name, "has a token with a line break, so Keras 3 cannot read it back", _AS_A_LIST)
    is_masked = config.get("mask_token", "") is not None and config["output_mode"] == "int"
    if len(tokens) <= is_masked + config.get("num_oov_indices", 1):
        raise _refusal(name, "is empty", "give the layer a vocabulary, or adapt() it to public data")
    return {
        "vocabulary": [int(token) for token in tokens] if kind == "IntegerLookup" else tokens,
        "idf_weights": None if idf_weights is None else idf_weights[: len(tokens)],
    }


def _lines(name: str, asset: bytes) -> list[str]:
    """Keras writes the file with the encoding and the line ends of the system that it runs on."""
    try:
        text = asset.decode()
    except UnicodeDecodeError:
        raise _refusal(name, "was not saved as UTF-8", _AS_A_LIST) from None
    return text.split("\r\n" if text.count("\r\n") == text.count("\n") else "\n")


def _refusal(name: str, found: str, way_out: str) -> InputError:
    return InputError(error(f"the vocabulary of the layer {name!r} {found}", way_out))
