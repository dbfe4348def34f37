"""Lowers a TFF computation to plain TensorFlow graphs, once, for every back end and for the audit."""
