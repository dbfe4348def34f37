"""Tokens and keys in the forms that sign-in services give them."""

import http.server
import json
import os
import threading
import time

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.runtime.edge import tokens
from task_builder.runtime.edge.tokens import Unauthorized, UnknownKey, Verifier
from task_builder.runtime.server.errors import JobError
from task_builder.support import certificates

PEM = certificates.self_signed("sign-in.invalid", 1)
CERTIFICATE = certificates.public_part(PEM).decode()
KEY = serialization.load_pem_private_key(PEM, None)
OTHER, RSA = ec.generate_private_key(ec.SECP256R1()), rsa.generate_private_key(65537, 2048)


def jwk(key, **fields):
    kind = jwt.algorithms.RSAAlgorithm if key is RSA else jwt.algorithms.ECAlgorithm
    return kind.to_jwk(key.public_key(), True) | fields


def public(key):
    forms = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_key().public_bytes(*forms).decode()


def signed(key=KEY, kid="k", **claims):
    claims = {"sub": "a", "aud": "app", "exp": time.time() + 60} | claims
    return jwt.encode({k: v for k, v in claims.items() if v is not None}, key, "ES256", kid and {"kid": kid})


def verifier(folder, content, **options):
    (folder / "keys").write_text(content if isinstance(content, str) else json.dumps(content))
    return Verifier(folder / "keys", **options)


SM2 = """-----BEGIN PUBLIC KEY-----
MFkwEwYHKoZIzj0CAQYIKoEcz1UBgi0DQgAEfP4zxeCNsXyBugM/AVD6PrpEDx2S
IgB2GMohqMnMjZmGGNZ+rcHoCBnA83fyrVVT7yU/XaUFQABGfyN9EEw72A==
-----END PUBLIC KEY-----
"""
FORMS = {
    "beside a key on an unknown curve": SM2 + public(KEY),
    "a public key": public(KEY),
    "a certificate": CERTIFICATE,
    "as Windows saves it": "\ufeff" + CERTIFICATE.replace("\n", "\r\n"),
    "an old key and a new": public(RSA) + public(OTHER) + public(KEY),
    "Firebase's map": {"j": public(OTHER), "k": CERTIFICATE},
    "one web key": jwk(KEY),
    "a set": {"keys": [jwk(RSA, kid="j"), jwk(KEY, kid="k")]},
    "with an encryption key of the same name": {"keys": [jwk(KEY, kid="k"), jwk(OTHER, kid="k", use="enc")]},
    "with keys for others": {"keys": [{"kty": "oct", "k": "c2VjcmV0"}, {"kty": "new"}, jwk(KEY, kid="k")]},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_takes_its_keys_tokens_and_no_others(form, tmp_path):
    found = verifier(tmp_path, FORMS[form])
    assert found.identity(signed()).device == found.identity(signed(kid=None)).device == "a"
    with pytest.raises(Unauthorized):
        found.identity(signed(ec.generate_private_key(ec.SECP256R1())))


def test_an_encryption_key_signs_nothing(tmp_path):
    with pytest.raises(Unauthorized):
        verifier(tmp_path, FORMS["with an encryption key of the same name"]).identity(signed(OTHER))


def test_the_claims_of_real_services(tmp_path):
    found = verifier(tmp_path, CERTIFICATE)
    assert found.identity(signed(aud=None, client_id="app")).is_for("app")
    assert not found.identity(signed(aud="other", client_id="app")).is_for("app")
    assert not found.identity(signed(aud=None)).is_for("app")
    assert not found.identity(signed(aud="an app")).is_for("app")
    assert found.identity(signed(iat=int(time.time()) + 15, nbf=int(time.time()) + 15, sub=42)).device == "42"
    for claims in ({"sub": True}, {"sub": 1.5}, {"sub": ["a"]}, {"nbf": time.time() + 600}):
        with pytest.raises(Unauthorized):
            found.identity(signed(**claims))
    with pytest.raises(Unauthorized, match="issuer"):
        verifier(tmp_path, CERTIFICATE, issuer="us").identity(signed(iss="them"))


@pytest.fixture
def always_due(monkeypatch):
    monkeypatch.setattr(tokens, "_FILE_AGES", (0, 0))
    monkeypatch.setattr(tokens, "_URL_AGES", (300, 0))


def test_a_replaced_file_is_noticed_whatever_its_time_and_a_broken_one_changes_nothing(tmp_path, always_due):
    found, stamp = verifier(tmp_path, public(OTHER)), (tmp_path / "keys").stat()
    for content, failure in ((public(KEY), ""), ("{", "cannot read"), ("[" * 99_999 + "{", "cannot read")):
        (tmp_path / "keys").write_text(content)
        os.utime(tmp_path / "keys", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
        found.refresh()
        assert found.identity(signed()).device == "a" and found.failure[:11] == failure


@pytest.mark.parametrize("form", ["a set", "Firebase's map"])
def test_keys_by_url_follow_a_rotation_and_outlast_the_service(form, always_due):
    served, asked = [{"keys": [jwk(OTHER, kid="old")]}], []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200 if served else 500)
            self.end_headers()
            self.wfile.write(json.dumps(served and served[-1]).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        found = Verifier(f"http://127.0.0.1:{server.server_port}/keys")
        for _ in range(3):
            found.refresh()
        assert len(asked) == 1 and found.identity(signed(OTHER, "old")).device == "a"
        served.append(FORMS[form])
        for kid in ("k", None):
            with pytest.raises(UnknownKey):
                found.identity(signed(kid=kid))
        with pytest.raises(Unauthorized, match="verification failed"):
            found.identity(signed(kid="old"))
        found.refresh(for_unknown_key=True)
        served.clear()
        found.refresh(for_unknown_key=True)
        assert found.identity(signed()).device == "a" and "500" in found.failure
        server.shutdown()


JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["EC", "RSA", "sig", "P-256", "AQAB", "", CERTIFICATE[:90]]),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["keys", "kty", "use", "key_ops", "n", "e"]), inner)
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None)
@given(content=JSON)
def test_any_other_file_is_refused_with_a_message(content, tmp_path_factory):
    with pytest.raises(JobError, match="cannot read"):
        verifier(tmp_path_factory.mktemp("keys"), json.dumps(content))
