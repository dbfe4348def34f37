"""Does the work of a Keras lookup layer, for which a device program has no ops. README.md gives the steps."""

import dataclasses
import functools
import re
import string
from collections.abc import Sequence

import numpy as np

from .fingerprint import fingerprint

TEXT, WHOLE, FLOAT = "string", "int64", "float32"  # What a vocabulary takes.
IDS, MULTI_HOT, COUNT, TF_IDF = "int", "multi_hot", "count", "tf_idf"  # What it gives.
WHITESPACE, CHARACTER = "whitespace", "character"

# TensorFlow knows letters, punctuation and spaces only in ASCII.
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_WORD = re.compile(r"\S+", re.ASCII)


class UnknownToken(Exception):
    """Its argument is a token that the vocabulary lacks, and has no bucket for."""


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    takes: str
    shape: tuple[int, ...]  # Of one example, as the app holds it.
    lower: bool
    strip_punctuation: bool
    split: str | None
    ngrams: tuple[int, ...]  # Their widths. Empty for the tokens as they are.
    mask_token: str | None
    oov_buckets: int
    output: str
    idf_weights: tuple[float, ...] = dataclasses.field(repr=False)
    # Whole numbers are in decimal, as JSON may round.
    tokens: tuple[str, ...] = dataclasses.field(repr=False)

    def apply(self, values: Sequence[str], size: int) -> np.ndarray:
        """Gives the `size` numbers that the program takes for one example's values."""
        tokens = [token for value in values for token in self._split(self._standardized(value))]
        if self.ngrams:
            spans = ((start, start + n) for n in self.ngrams for start in range(len(tokens) - n + 1))
            tokens = [" ".join(tokens[start:end]) for start, end in spans]
        if self.output == IDS:
            ids = [0 if token == self.mask_token else self._id(token) for token in tokens[:size]]
            return np.array(ids + [0] * (size - len(ids)))
        ids = [self._id(token) for token in tokens if token != self.mask_token]
        counts = np.bincount(ids, minlength=size).astype(np.float32)
        if self.output == TF_IDF:
            return counts * self._weights
        return np.minimum(counts, 1) if self.output == MULTI_HOT else counts

    def _standardized(self, text: str) -> str:
        text = text.translate(_LOWER) if self.lower else text
        return text.translate(_NO_PUNCTUATION) if self.strip_punctuation else text

    def _split(self, text: str) -> list[str]:
        if self.split == CHARACTER:
            return ["\ufffd" if _is_noncharacter(ord(each)) else each for each in text]
        return _WORD.findall(text) if self.split == WHITESPACE else [text]

    def _id(self, token: str) -> int:
        first = int(self.output == IDS and self.mask_token is not None)
        if (place := self._places.get(token)) is not None:
            return first + self.oov_buckets + place
        if not self.oov_buckets:
            raise UnknownToken(token)
        if self.oov_buckets == 1:
            return first
        return first + (fingerprint(token.encode()) if self.takes == TEXT else int(token)) % self.oov_buckets

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {token: place for place, token in enumerate(self.tokens)}

    @functools.cached_property
    def _weights(self) -> np.ndarray:
        return np.array(self.idf_weights, np.float32)


def _is_noncharacter(point: int) -> bool:
    return 0xFDD0 <= point <= 0xFDEF or point & 0xFFFE == 0xFFFE
