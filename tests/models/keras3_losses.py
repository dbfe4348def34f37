"""The losses that only Keras 3 has, on inputs that need only NumPy.

To print EXPECTED again, run this file where Keras 3 and JAX are installed.
"""

import numpy as np

_RANDOM = np.random.default_rng(0)
LOGITS = _RANDOM.normal(size=(5, 6, 4)).astype(np.float32)
SOFTMAX = np.exp(LOGITS) / np.exp(LOGITS).sum(-1, keepdims=True)
UNIT = LOGITS[:, 0] / np.linalg.norm(LOGITS[:, 0], axis=1, keepdims=True)
CLASSES = _RANDOM.integers(0, 4, (5, 6))
TAGS = _RANDOM.integers(0, 2, (5, 6, 4)).astype(np.float32)
WEIGHTS = np.float32([1, 0, 2, 0.5, 3])

# Keras's class, its options, the output, the label, and whether the examples are weighted.
CASES = {
    "dice": ("Dice", {}, SOFTMAX, TAGS, False),
    "dice_by_example": ("Dice", {"axis": (1, 2)}, SOFTMAX, TAGS, True),
    "tversky": ("Tversky", {"alpha": 0.3, "beta": 0.9, "axis": 1}, SOFTMAX, TAGS, False),
    "generalized": ("CategoricalGeneralizedCrossEntropy", {"q": 0.7}, SOFTMAX, CLASSES, False),
    "circle": ("Circle", {"gamma": 4.0}, UNIT, np.array([7, 3, 7, 3, 9]), False),
    "circle_with_diagonal": ("Circle", {"remove_diagonal": False}, UNIT, np.array([7, 3, 7, 3, 9]), False),
    "ctc": ("CTC", {}, LOGITS, np.array([[1, 1, 2], [3, 0, 0], [0, 0, 0], [2, 3, 2], [1, 2, 0]]), True),
    "sparse_focal": (
        "SparseCategoricalFocalCrossentropy",
        {"alpha": [0.1, 0.2, 0.3, 0.9], "from_logits": True, "ignore_class": 2},
        LOGITS,
        CLASSES,
        False,
    ),
    "smoothed": ("SparseCategoricalCrossentropy", {"label_smoothing": 0.2}, SOFTMAX, CLASSES, False),
    "by_weights": ("MeanSquaredError", {"reduction": "mean_with_sample_weight"}, UNIT, TAGS[:, 0], True),
}
# From Keras 3.16: the loss, and its gradient's product with the cosine of the output.
EXPECTED = {
    "dice": (0.6656237, -0.9450756),
    "dice_by_example": (0.8584992, -1.280221),
    "tversky": (0.7604386, -0.882732),
    "generalized": (0.9130076, -1.660752),
    "circle": (4.272702, -5.451096),
    "circle_with_diagonal": (65.79189, -139.5518),
    "ctc": (7.400576, -0.7869841),
    "sparse_focal": (0.4507519, 0.01224134),
    "smoothed": (1.682237, -4.383267),
    "by_weights": (0.7235017, -0.8361552),
}

if __name__ == "__main__":
    import jax
    import keras

    for name, (kind, options, output, label, is_weighted) in CASES.items():
        loss = getattr(keras.losses, kind)(**options)
        value, slope = jax.value_and_grad(loss, 1)(label, output, WEIGHTS if is_weighted else None)
        print(f'    "{name}": ({value:.7g}, {np.sum(slope * np.cos(output)):.7g}),')
