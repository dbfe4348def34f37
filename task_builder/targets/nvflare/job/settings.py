"""A job's fixed names, and what each machine decides for itself, through its environment."""

import os
import pathlib
import re
from collections.abc import Mapping

from ....runtime.server.errors import JobError

# The app's folder for the rules, graphs and weights. It is not under custom/, where `nvflare job submit` takes
# every JSON file for a configuration and rewrites it.
ASSETS = "task"
TRAIN, VALIDATE = "train", "validate"  # NVFlare's usual task names.
POLL = "poll"  # The task that asks a site whether it can run the others.
PAYLOAD = "task_builder"  # The key of an edge job's Report or Notice in NVFlare's message.

SITE_DATA = "TASK_BUILDER_SITE_DATA"
SITE_ENCODING = "TASK_BUILDER_SITE_ENCODING"
SITE_SCRIPT = "TASK_BUILDER_SITE_SCRIPT"
SITE_DIR = "TASK_BUILDER_SITE_DIR"
SITE_TRUSTS_SERVER = "TASK_BUILDER_SITE_TRUSTS_SERVER"
SERVER_DIR = "TASK_BUILDER_SERVER_DIR"
TIMEOUT = "TASK_BUILDER_SITE_TIMEOUT"

DEVICE_TIMEOUT = "TASK_BUILDER_DEVICE_TIMEOUT"
ROUND_TIMEOUT = "TASK_BUILDER_ROUND_TIMEOUT"
INVITING_TIMEOUT = "TASK_BUILDER_INVITING_TIMEOUT"
EDGE_HOST = "TASK_BUILDER_EDGE_HOST"
EDGE_PORT = "TASK_BUILDER_EDGE_PORT"
EDGE_KEY = "TASK_BUILDER_EDGE_KEY"
NO_KEY = "none"  # The value of EDGE_KEY for a leaf that believes the names that devices give.
EDGE_AUDIENCE = "TASK_BUILDER_EDGE_AUDIENCE"
EDGE_ISSUER = "TASK_BUILDER_EDGE_ISSUER"
EDGE_ORIGINS = "TASK_BUILDER_EDGE_ORIGINS"
EDGE_POLL_RATE = "TASK_BUILDER_EDGE_POLL_RATE"

_DEFAULT_TIMEOUT = 600


def path_setting(variable: str, **placeholders: str) -> pathlib.Path | None:
    """None if it is unset. Each {name} in it is filled in; other braces are part of the path."""
    if not (text := os.environ.get(variable)):
        return None
    path = pathlib.Path(os.path.expanduser(filled(text, placeholders)))
    if not path.is_absolute():
        raise JobError(f"{variable} is {text!r}; give an absolute path, since NVFlare changes folder")
    return path


def filled(text: str, placeholders: Mapping[str, str]) -> str:
    return re.sub(r"\{(\w+)\}", lambda match: placeholders.get(match[1], match[0]), text)


def is_true(variable: str) -> bool:
    text = os.environ.get(variable, "").strip()
    if text.lower() not in ("", "true", "false"):
        raise JobError(f"{variable} is {text!r}; give true or false")
    return text.lower() == "true"


def timeout_seconds() -> int:
    return whole_number(TIMEOUT, _DEFAULT_TIMEOUT, "a whole number of seconds")


def whole_number(variable: str, default: int, kind: str, most: int = 9_999_999) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not re.fullmatch(r"[1-9][0-9]{0,6}", text) or int(text) > most:
        raise JobError(f"{variable} is {text!r}; give {kind}, from 1 to {most}")
    return int(text)
