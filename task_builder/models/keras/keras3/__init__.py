"""Reads and writes the .keras files of Keras 3, which the Keras 2 in TensorFlow 2.14 cannot open."""
