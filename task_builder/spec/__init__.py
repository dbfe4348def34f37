"""From the text of a spec to a resolved Task. Nothing here imports TensorFlow."""
