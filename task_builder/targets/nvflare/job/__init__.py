"""The code that runs inside an NVFlare job.

It is copied into the job with the runtime package, and imports only those two (relatively), NumPy, nvflare
and TensorFlow. A site with its own training code imports nothing that needs TensorFlow.
"""
