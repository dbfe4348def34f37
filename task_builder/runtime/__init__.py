"""What runs a built task: its data, its graphs and its server.

This package is copied whole into NVFlare jobs, so it imports only itself (relatively), NumPy and TensorFlow.
"""
