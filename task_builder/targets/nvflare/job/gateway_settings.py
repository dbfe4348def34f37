"""A leaf's settings, as its gateway takes them."""

import pathlib
import socket
import ssl

from ....runtime.edge.gateway import GatewaySettings, listening_socket
from ....runtime.edge.tokens import Verifier
from ....runtime.server.errors import JobError
from .settings import EDGE_AUDIENCE, EDGE_HOST, EDGE_KEY, EDGE_PORT, NO_KEY, Settings


def gateway_settings(own: Settings, folder: pathlib.Path) -> GatewaySettings:
    if not own.edge_key:
        # Listening on loopback proves nothing: that is where a proxy on the same machine forwards to.
        raise JobError(
            f"the leaf has no key, so anyone could pose as any device; set {EDGE_KEY} to your sign-in "
            f"service's public key, or to {NO_KEY} for a trial with nothing in front of the leaf"
        )
    verifier = None if own.edge_key == NO_KEY else Verifier(own.edge_key, own.edge_issuer)
    if verifier and isinstance(own.edge_key, str) and not own.edge_audience:
        raise JobError(
            f"a sign-in service may sign for its other customers with the same keys; set {EDGE_AUDIENCE} to "
            "your app's id there"
        )
    tls = None
    if own.edge_certificate:
        try:
            (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(own.edge_certificate)
        except OSError as failure:
            raise JobError(
                f"cannot read {own.edge_certificate} as a certificate and its key: {failure.strerror}"
            ) from None
    return GatewaySettings(
        folder,
        own.edge_host,
        own.edge_port,
        verifier,
        own.edge_audience,
        own.edge_origins,
        own.edge_poll_rate,
        tls,
    )


def bound(gateway: GatewaySettings) -> socket.socket:
    """Raises JobError, whose cause is an OSError if the settings may be right."""
    try:
        return listening_socket(gateway)
    except JobError as refusal:
        raise JobError(f"{refusal}; set {EDGE_KEY} to your sign-in service's public key") from None
    except OSError as failure:
        raise JobError(
            f"cannot listen on {gateway.host}, port {gateway.port}: {failure.strerror}; "
            f"correct {EDGE_HOST} or {EDGE_PORT}"
        ) from failure
