"""Writes three models and data/ beside the spec, from the text of a play: python make_inputs.py PLAY.txt

A speech starts after an empty line, with a line that holds its speaker's name and a colon. Each speaker is a client.
data/phones.csv has raw text instead: five lines, drawn at random, for each of 20,000 phones.
"""

import argparse
import csv
import pathlib
import string
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

# The alphabet is fixed, since one made from the speakers' text would not be covered by ε.
PADDING, UNKNOWN = 0, 1
IDS = {character: number for number, character in enumerate("\n" + string.printable[:95], 2)}
SYMBOLS = 2 + len(IDS)
STEPS = 48
HELD_OUT_SHARE = 0.1
PHONES, LINES_ON_A_PHONE = 20_000, 5
WORDS, WORD_IDS = 12, 1003  # Of a line; and for padding, an unknown word, the start and 1,000 words.

layers = tf.keras.layers


def spoken_lines(text: str) -> Iterator[tuple[str, str]]:
    """Each line with its speaker. A paragraph that names none, such as a stage direction, is left out."""
    speaker, is_first = "", True
    for line in map(str.strip, text.splitlines()):
        if is_first:
            speaker = line[:-1].strip() if line.endswith(":") else ""
        elif line and speaker:
            yield speaker, line
        is_first = not line


def examples_of(line: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A newline starts the input and ends the label. A long line goes on in a second example."""
    ids = [IDS.get(character, UNKNOWN) for character in f"\n{line}\n"]
    for start in range(0, len(ids) - 1, STEPS):
        piece = np.array(ids[start : start + STEPS + 1], np.int32)
        padding = (0, STEPS + 1 - len(piece))
        yield np.pad(piece[:-1], padding), np.pad(piece[1:], padding)


def write_data(folder: pathlib.Path, text: str) -> None:
    lines = list(spoken_lines(text))
    count = round(HELD_OUT_SHARE * len(lines))
    if not count:
        raise ValueError(f"it has {len(lines)} spoken lines; start each speech with a line such as 'HAMLET:'")
    held_out, training = np.split(np.random.default_rng(0).permutation(len(lines)), [count])
    (folder / "data").mkdir(parents=True, exist_ok=True)
    for name, chosen in (("training", training), ("held_out", held_out)):
        rows = [(lines[index][0], *pair) for index in chosen for pair in examples_of(lines[index][1])]
        speakers, x, y = map(np.array, zip(*rows, strict=True))
        clients = {"client": speakers} if name == "training" else {}
        np.savez_compressed(folder / "data" / f"{name}.npz", x=x, y=y, **clients)


def write_phones(path: pathlib.Path, text: str) -> None:
    lines = [line for _, line in spoken_lines(text)]
    drawn = np.random.default_rng(0).integers(len(lines), size=PHONES * LINES_ON_A_PHONE)
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = ((number // LINES_ON_A_PHONE, lines[index]) for number, index in enumerate(drawn))
        csv.writer(file).writerows([("client", "text"), *rows])


def recurrent_model(steps: int = STEPS, symbols: int = SYMBOLS, units: int = 128) -> tf.keras.Model:
    return tf.keras.Sequential(
        [
            tf.keras.Input([steps], dtype="int32"),
            layers.Embedding(symbols, 32, tf.initializers.RandomNormal(stddev=1), mask_zero=True),
            layers.GRU(units, return_sequences=True),
            layers.Dense(symbols),
        ]
    )


def transformer(width: int = 64) -> tf.keras.Model:
    ids = tf.keras.Input([STEPS], dtype="int32")
    embedded = layers.Embedding(SYMBOLS, width, tf.initializers.RandomNormal(stddev=1), mask_zero=True)(ids)
    # Its bias is a learnt vector for each position.
    placed = layers.EinsumDense("btd,de->bte", (STEPS, width), bias_axes="te")(embedded)
    x = layers.Add()([embedded, placed])
    attended = layers.MultiHeadAttention(4, width // 4)(x, x, use_causal_mask=True)
    x = layers.LayerNormalization()(layers.Add()([x, attended]))
    mixed = layers.Dense(width)(layers.Dense(4 * width, "relu")(x))
    x = layers.LayerNormalization()(layers.Add()([x, mixed]))
    return tf.keras.Model(ids, layers.Dense(SYMBOLS)(x))


def make_inputs(folder: pathlib.Path, text: str) -> None:
    write_data(folder, text)
    write_phones(folder / "data" / "phones.csv", text)
    tf.keras.utils.set_random_seed(0)
    transformer().save(folder / "transformer.keras")
    recurrent_model().save(folder / "model.keras")
    recurrent_model(WORDS, WORD_IDS, 32).save(folder / "words.keras")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("play", type=pathlib.Path, help="a UTF-8 text file")
    play = parser.parse_args().play
    try:
        make_inputs(pathlib.Path(__file__).parent, play.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as problem:
        parser.error(f"{play}: {problem}")
