"""What runs a built task: its data, its graphs and its server.

An NVFlare job gets a copy of the modules that it imports, so it imports only itself (relatively) and what NVFlare and
TensorFlow install. At a site, pyarrow is imported only to read Parquet. SciPy is imported only to add up several
tasks, and ai-edge-litert only to run a device program.
"""
