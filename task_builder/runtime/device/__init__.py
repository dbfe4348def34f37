"""What an app needs to take part in a round. It imports NumPy and ai-edge-litert, and no TensorFlow."""
