"""The nvflare target: a job folder for NVIDIA FLARE. Building one does not import nvflare."""
