"""PyTorch models, read from a .pt2 archive without torch and translated to TensorFlow's ops."""
