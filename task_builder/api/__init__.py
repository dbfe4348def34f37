"""check, build, export and upload: the stages, called in order."""
