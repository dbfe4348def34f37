"""The nvflare target: a job folder for NVIDIA FLARE. Only the modules under job/ import nvflare."""
