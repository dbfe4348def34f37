"""Reads and checks the keys and certificates that `deploy` is given."""

import contextlib
import json
import ssl
import tempfile
from typing import Any

from task_builder.api.deploy.options import DeployOptions
from task_builder.runtime.secure.keys import sealing_key
from task_builder.runtime.server.errors import JobError
from task_builder.support import certificates
from task_builder.support.diagnostics import InputError, printable
from task_builder.support.user_files import PathLike, user_path
from task_builder.targets.nvflare.deployment.topology import Topology

_LARGEST_PEM = 1 << 20


def _read(path: PathLike, flag: str) -> bytes:
    try:
        with user_path(path).open("rb") as file:
            content = file.read(_LARGEST_PEM + 1)
    except OSError as failure:
        raise InputError.of(f"cannot read {flag}: {failure.strerror}", at=user_path(path)) from None
    if len(content) > _LARGEST_PEM:
        raise InputError.of(f"{flag} is over 1 MiB, which no key or certificate is", at=user_path(path))
    return content


def sign_in_keys(options: DeployOptions) -> bytes | None:
    from task_builder.runtime.edge.tokens import Verifier

    if not options.key or "://" in str(options.key):
        return None
    content = _read(options.key, "--key")
    listed = _web_keys(content)
    if b"PRIVATE KEY" in content or any("d" in key for key in listed):
        message = "--key holds a private key, with which a leaf could make tokens"
        raise InputError.of(message, "give only the public one", at=user_path(options.key))
    try:
        Verifier(user_path(options.key))
    except JobError as failure:
        raise InputError.of(printable(str(failure))) from None
    # A symmetric key is a secret, and no leaf has a use for it.
    public = [key for key in listed if key.get("kty") != "oct"]
    return content if public == listed else json.dumps({"keys": public}, indent=2).encode()


def _web_keys(content: bytes) -> list[dict[str, Any]]:
    """Those of a JSON Web Key or Key Set. A file in any other form has none."""
    try:
        fields = json.loads(content)
        return [key for key in fields.get("keys", [fields]) if key.get("kty")]
    except (ValueError, TypeError, AttributeError, RecursionError):
        return []


def own_certificate(options: DeployOptions, topology: Topology) -> bytes | None:
    if not options.certificate:
        if options.certificate_key:
            raise InputError.of("--certificate_key needs --certificate")
        return None
    files = ((options.certificate, "--certificate"), (options.certificate_key, "--certificate_key"))
    pem = b"".join(_read(path, flag).removeprefix(b"\xef\xbb\xbf") + b"\n" for path, flag in files if path)
    at = user_path(options.certificate)
    with tempfile.NamedTemporaryFile() as both:
        both.write(pem)
        both.flush()
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(both.name, password="")
        except ssl.SSLError:
            help = (
                "give a chain of certificates, and in --certificate_key the first one's key with no password"
            )
            raise InputError.of("this is not a certificate in PEM with its key", help, at=at) from None
    if not certificates.is_for(pem, topology.host):
        raise InputError.of(f"this certificate is not for {topology.host}", "give that name in --host", at=at)
    if certificates.days_left(pem) < 0:
        raise InputError.of("this certificate has expired", at=at)
    return pem


def keyholder_certificate(options: DeployOptions) -> bytes | None:
    if not options.keyholder_key:
        return None
    content, at = _read(options.keyholder_key, "--keyholder_key"), user_path(options.keyholder_key)
    with contextlib.suppress(ValueError):
        if sealing_key(content):
            return certificates.public_part(content)
    help = "ask the keyholder for the keyholder.pub that `build_task keyholder init` wrote"
    raise InputError.of("this file lacks a keyholder's public keys or its certificate", help, at=at)
