"""The folder that a build leaves. Opening and verifying one needs no TensorFlow."""
