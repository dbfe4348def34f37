"""What a STATISTICS task has in a model's place: its weights are the noised sums, which are all that it releases."""

import json

import numpy as np
import tensorflow as tf

from task_builder.models.features import spec_of
from task_builder.models.model import Model, Prediction
from task_builder.runtime.schema import ExampleSchema, Feature
from task_builder.runtime.stored import to_plain
from task_builder.spec.tally import FILE, Tally


def tally_model(tally: Tally) -> Model:
    """Its one trainable weight is the sum of the rounds' tallies. The others are the rounds done and the variance of
    that sum's noise; and then, for each tree, a row for each word: its count, the noise's deviation, and its letters.
    """
    words = (np.zeros((part.most_prefixes, 2 + part.column.longest), np.float32) for part in tally.trees)
    row = Feature("x", "float32", (sum(part.column.width for part in tally.parts),))
    return Model(
        kind="",
        trainable=(np.zeros(tally.size, np.float32),),
        non_trainable=(np.zeros(2, np.float32), *words),
        batch_spec=(spec_of(row),),
        schema=ExampleSchema((row,), None),
        outputs=(),
        forward=lambda *_: Prediction((), (), tf.zeros([])),
        source_files={FILE: json.dumps(to_plain(tally)).encode()},
    )
