"""The second party to secure aggregation. It needs NumPy, SciPy and `cryptography`, and no TensorFlow.

To review it, read this folder, runtime/secure/, runtime/device/terms.py, and `sensitivity_squared` of each mechanism.
"""
