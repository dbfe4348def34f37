"""Stops pip on an unsupported platform, before it blames a dependency. The settings are in pyproject.toml."""

import runpy
import sys

import setuptools

problem = runpy.run_path("task_builder/toolchain/platforms.py")["why_unsupported"]()
if problem:
    sys.exit(problem)

# The tags make pip refuse a built wheel elsewhere in the same way.
setuptools.setup(options={"bdist_wheel": {"python_tag": "cp311", "plat_name": "linux_x86_64"}})
