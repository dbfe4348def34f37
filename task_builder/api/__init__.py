"""Every entry point: the stages, called in order."""
