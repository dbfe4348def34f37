"""A job's fixed names, and what each machine decides for itself."""

import dataclasses
import difflib
import os
import pathlib
import re
import tomllib
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any

from ....runtime.server.errors import JobError

# The app's folder for the rules, graphs and weights. It is not under custom/, where `nvflare job submit` takes
# every JSON file for a configuration and rewrites it.
ASSETS = "task"
TRAIN, VALIDATE = "train", "validate"  # NVFlare's usual task names.
POLL = "poll"  # The task that asks a site whether it can run the others.
PAYLOAD = "task_builder"  # The key of an edge job's Report or Notice in NVFlare's message.
LABEL = "task_builder"  # The entry that a submitted job's meta.json gains. The server lists it with the job.
FILE = "local/task_builder.toml"  # In a machine's kit.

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
KEYHOLDER_URL = "TASK_BUILDER_KEYHOLDER_URL"
KEYHOLDER_CERTIFICATE = "TASK_BUILDER_KEYHOLDER_CERTIFICATE"
ROOT_CERTIFICATE = "TASK_BUILDER_ROOT_CERTIFICATE"
EDGE_DIR = "TASK_BUILDER_EDGE_DIR"
EDGE_CERTIFICATE = "TASK_BUILDER_EDGE_CERTIFICATE"
EDGE_HOST = "TASK_BUILDER_EDGE_HOST"
EDGE_PORT = "TASK_BUILDER_EDGE_PORT"
EDGE_KEY = "TASK_BUILDER_EDGE_KEY"
NO_KEY = "none"  # The value of EDGE_KEY for a leaf that believes the names that devices give.
EDGE_AUDIENCE = "TASK_BUILDER_EDGE_AUDIENCE"
EDGE_ISSUER = "TASK_BUILDER_EDGE_ISSUER"
EDGE_ORIGINS = "TASK_BUILDER_EDGE_ORIGINS"
EDGE_POLL_RATE = "TASK_BUILDER_EDGE_POLL_RATE"

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s*]+")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

# Takes a value, and the folder that it may be relative to. Raises ValueError with what to give instead.
_Reader = Callable[[Any, pathlib.Path | None], Any]


def _text(value: Any, base: pathlib.Path | None) -> str:
    if not isinstance(value, str):
        raise ValueError("give text, in quotes")
    return value.strip()


def _path(value: Any, base: pathlib.Path | None) -> pathlib.Path:
    if not isinstance(value, str):
        raise ValueError("give a path, in quotes")
    path = pathlib.Path(os.path.expanduser(value))
    if not (base or path.is_absolute()):
        raise ValueError("give an absolute path, since NVFlare changes folder")
    return pathlib.Path(os.path.normpath(base / path)) if base and not path.is_absolute() else path


def _truth(value: Any, base: pathlib.Path | None) -> bool:
    if (text := str(value).strip().lower()) not in ("true", "false"):
        raise ValueError("give true or false")
    return text == "true"


def _number(kind: str, most: int = 9_999_999) -> _Reader:
    def read(value: Any, base: pathlib.Path | None) -> int:
        if not re.fullmatch(r"[1-9][0-9]{0,6}", text := str(value).strip()) or int(text) > most:
            raise ValueError(f"give {kind}, from 1 to {most}")
        return int(text)

    return read


def _key(value: Any, base: pathlib.Path | None) -> pathlib.Path | str:
    if (text := _text(value, base)).lower() == NO_KEY:
        return NO_KEY
    if "://" not in text:
        return _path(value, base)
    place = urllib.parse.urlsplit(text)
    if place.scheme != "https" and (place.scheme != "http" or place.hostname not in _LOOPBACK):
        raise ValueError(
            "give an https address, since whoever could change the keys could pose as any device"
        )
    return text


def _https(value: Any, base: pathlib.Path | None) -> str:
    if not (text := _text(value, base)).startswith("https://"):
        raise ValueError("give an https address")
    return text


def _origins(value: Any, base: pathlib.Path | None) -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple) else str(value).split(",")
    origins = tuple(filter(None, (str(each).strip().lower() for each in listed)))
    if not all(map(_ORIGIN.fullmatch, origins)):
        raise ValueError("write each as https://app.example.com, with no path")
    return origins


def _setting(default: Any, read: _Reader) -> Any:
    return dataclasses.field(default=default, metadata={"read": read})


_SECONDS, _PORT = _number("a whole number of seconds"), _number("a port", 65535)


@dataclasses.dataclass(frozen=True)
class Settings:
    """docs/deploy.md describes each. A site's paths have placeholders, for `filled_path`."""

    server_dir: pathlib.Path | None = _setting(None, _path)
    site_timeout: int = _setting(600, _SECONDS)
    device_timeout: int = _setting(120, _SECONDS)
    round_timeout: int = _setting(1200, _SECONDS)
    inviting_timeout: int = _setting(10, _SECONDS)
    keyholder_url: str | None = _setting(None, _https)
    keyholder_certificate: pathlib.Path | None = _setting(None, _path)
    root_certificate: pathlib.Path | None = _setting(None, _path)

    edge_dir: pathlib.Path | None = _setting(None, _path)
    edge_host: str = _setting("127.0.0.1", _text)
    edge_port: int = _setting(8340, _PORT)
    edge_certificate: pathlib.Path | None = _setting(None, _path)
    edge_key: pathlib.Path | str | None = _setting(None, _key)  # Text is a URL, or NO_KEY.
    edge_audience: str | None = _setting(None, _text)
    edge_issuer: str | None = _setting(None, _text)
    edge_origins: tuple[str, ...] = _setting((), _origins)
    edge_poll_rate: int = _setting(200, _number("polls a second"))

    metrics_host: str = _setting("127.0.0.1", _text)
    metrics_port: int | None = _setting(None, _PORT)

    site_data: pathlib.Path | None = _setting(None, _path)
    site_encoding: str | None = _setting(None, _text)
    site_script: pathlib.Path | None = _setting(None, _path)
    site_dir: pathlib.Path | None = _setting(None, _path)
    site_budget: str = _setting("", _text)
    site_trusts_server: bool = _setting(False, _truth)

    @classmethod
    def load(cls, kit: pathlib.Path) -> "Settings":
        """The kit's file, and for what that leaves out, the environment: NVFlare's simulator has no kits."""
        path, values = kit.absolute() / FILE, {}
        try:
            stated = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}
        except OSError as failure:
            raise JobError(f"cannot read {path}: {failure.strerror}") from None
        except ValueError as failure:
            raise JobError(f"{path} is not TOML in UTF-8: {failure}") from None
        for field in dataclasses.fields(cls):
            if field.name in stated:
                name, value, base = f"{field.name} in {path}", stated.pop(field.name), path.parent
            else:
                name, base = f"TASK_BUILDER_{field.name.upper()}", None
                value = os.environ.get(name, "")
            if str(value).strip():
                values[field.name] = checked(field.name, value, name, base)
        for name in stated:
            names = [field.name for field in dataclasses.fields(cls)]
            close = difflib.get_close_matches(name.lower().removeprefix("task_builder_"), names, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise JobError(f"{path} has {name!r}, which is not a setting{hint}")
        return cls(**values)


def checked(setting: str, value: Any, name: str, base: pathlib.Path | None = None) -> Any:
    """`name` is what the user called the setting."""
    try:
        return Settings.__dataclass_fields__[setting].metadata["read"](value, base)
    except ValueError as failure:
        raise JobError(f"{name} is {value!r}; {failure}") from None


def filled(text: str, placeholders: Mapping[str, str]) -> str:
    """Each {name} in it is filled in. Other braces stay."""
    return re.sub(r"\{(\w+)\}", lambda match: placeholders.get(match[1], match[0]), text)


def filled_path(path: pathlib.Path | None, **placeholders: str) -> pathlib.Path | None:
    return path and pathlib.Path(filled(str(path), placeholders))
