"""What runs a built task: its data, its graphs and its server.

This package is copied whole into NVFlare jobs, so it imports only itself (relatively), NumPy, TensorFlow and
what TensorFlow itself installs. pyarrow is imported only when a Parquet file is read.
"""
