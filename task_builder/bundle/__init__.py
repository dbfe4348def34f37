"""The folder that a build leaves. Only `contents` and `processes` import TensorFlow."""
