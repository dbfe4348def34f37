"""A job's fixed names, and what each machine decides for itself, through its environment."""

import os
import pathlib
import re

from ....runtime.server.errors import JobError

# The app's folder for the rules, graphs and weights. It is not under custom/, where `nvflare job submit` takes
# every JSON file for a configuration and rewrites it.
ASSETS = "task"
TRAIN, VALIDATE = "train", "validate"  # NVFlare's usual task names.

SITE_DATA = "TASK_BUILDER_SITE_DATA"
SITE_ENCODING = "TASK_BUILDER_SITE_ENCODING"
SITE_SCRIPT = "TASK_BUILDER_SITE_SCRIPT"
SERVER_DIR = "TASK_BUILDER_SERVER_DIR"
TIMEOUT = "TASK_BUILDER_SITE_TIMEOUT"

_DEFAULT_TIMEOUT = 600


def path_setting(variable: str, **placeholders: str) -> pathlib.Path | None:
    """None if it is unset. Each {name} in it is filled in; other braces are part of the path."""
    if not (text := os.environ.get(variable)):
        return None
    filled = re.sub(r"\{(\w+)\}", lambda match: placeholders.get(match[1], match[0]), text)
    path = pathlib.Path(os.path.expanduser(filled))
    if not path.is_absolute():
        raise JobError(f"{variable} is {text!r}; give an absolute path, since NVFlare changes folder")
    return path


def timeout_seconds() -> int:
    text = os.environ.get(TIMEOUT, "").strip() or str(_DEFAULT_TIMEOUT)
    if not re.fullmatch(r"[1-9][0-9]{0,6}", text):
        raise JobError(f"{TIMEOUT} is {text!r}; give a whole number of seconds, from 1 to 9999999")
    return int(text)
