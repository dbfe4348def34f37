"""The odp target: plans, checkpoints and tasks for Android On-Device Personalization."""
