"""Settings that TensorFlow reads once, when it is imported. What the user has set stays."""

import os
import platform


def prefer_onednn() -> None:
    """oneDNN's convolutions are quicker on AMD too, where they are off."""
    if platform.machine() == "x86_64":
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def set_tensorflow_defaults() -> None:
    """For simulations. Each core has a client of its own, so sharing an op out between cores only costs time."""
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    prefer_onednn()
