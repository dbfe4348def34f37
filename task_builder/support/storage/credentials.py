"""Tokens from the environment, and the only two calls that look for Google's default credentials."""

import ipaddress
import os
import re
from typing import Any

from task_builder.support.diagnostics import InputError

STORAGE_TOKEN = "TASK_BUILDER_STORAGE_TOKEN"
UPLOAD_TOKEN = "TASK_BUILDER_UPLOAD_TOKEN"
SERVE_TOKEN = "TASK_BUILDER_SERVE_TOKEN"


def token_from(variable: str) -> str | None:
    token = os.environ.get(variable, "").strip()
    # An HTTP library would refuse such a header with an error that quotes it.
    if not re.fullmatch(r"[!-~]*", token):
        help = 'set it to the token alone, without "Bearer"'
        raise InputError.of(f"{variable} holds a space or another character that no token has", help)
    return token or None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def default_storage_credentials() -> Any:
    import google.auth

    return google.auth.default(scopes=["https://www.googleapis.com/auth/devstorage.read_write"])[0]


def default_identity_token(audience: str) -> str | None:
    """A service account's token that is good at `audience` alone, or None if there is no such account."""
    import google.auth.exceptions
    import google.auth.transport.requests
    import google.oauth2.id_token

    try:
        return google.oauth2.id_token.fetch_id_token(google.auth.transport.requests.Request(), audience)
    except google.auth.exceptions.GoogleAuthError:
        return None
