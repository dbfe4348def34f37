"""The nvflare target: a job folder for NVIDIA FLARE. Only job/ and admin/server.py import nvflare."""
