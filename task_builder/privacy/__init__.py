"""Privacy accounting. Nothing here imports TensorFlow."""
