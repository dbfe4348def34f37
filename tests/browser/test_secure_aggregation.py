"""A browser masks as docs/secure-aggregation.md says, and only for terms that a pinned keyholder has signed."""

import base64
import json
import pathlib
import re

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from task_builder import DeviceClient
from task_builder.runtime.device.terms import TaskTerms
from task_builder.runtime.secure.keys import public_pem, signed_message
from task_builder.runtime.secure.masks import opened, seed_info, sum_of_streams
from tests import builds

pytestmark = pytest.mark.slow
PAGE = (pathlib.Path(__file__).parents[2] / "docs/secure-aggregation.md").read_text()
VECTORS = json.loads(re.findall(r"```json(.*?)```", PAGE, re.DOTALL)[-1])
SIGNING = Ed25519PrivateKey.from_private_bytes(bytes.fromhex(VECTORS["ed25519_private"]))
OPENING = X25519PrivateKey.from_private_bytes(bytes.fromhex(VECTORS["x25519_private"]))
STRANGER = Ed25519PrivateKey.generate()
PUBLIC = (public_pem(OPENING.public_key()) + public_pem(SIGNING.public_key())).decode()
JOIN = "(options) => joinTask({ ...defaults, examples: {}, ...options }).catch(String)"
X, Y = builds.make_clients()[0]


def offer(gateway, program, signer=SIGNING, encoding="MASKED_INT32", run=None, **figures):
    """A job with two runs, of which the first is clipped. `run` changes the second. Returns the terms' bytes."""
    gateway.offer(program)
    files = gateway.job["job_data"]["training"]
    manifest, terms = (json.loads(gateway.blobs[files[name]]) for name in ("manifest", "terms"))
    files["manifest"] = gateway.blob(json.dumps(manifest | {"upload_encoding": encoding}).encode())
    first = {"offset": 0, "size": 10, "norm": 0.001, "step": 2.0**-30}
    second = {"offset": 10, "size": manifest["upload"]["size"] - 10, "norm": 100.0, "step": 2.0**-20}
    terms["phases"]["training"] |= {
        "manifest_sha256": files["manifest"].removeprefix("blobs/"),
        "bounds": [first, second | (run or {})],
    }
    secure = {"keyholder_key": VECTORS["x25519_public"], "mechanism": "FIXED_GAUSSIAN", "parameters": {}}
    data = json.dumps(terms | {"secure_aggregation": secure} | figures).encode()
    files["terms"] = gateway.blob(data)
    files["signature"] = signer.sign(signed_message(files["terms"].removeprefix("blobs/"))).hex()
    return data


def unmasked(sent, terms):
    upload, sealed = (base64.b64decode(sent["result"][name]) for name in ("upload", "seed"))
    (seed,) = opened([sealed], OPENING, seed_info(terms.digest, "training", int(sent["task_id"])))
    words = np.frombuffer(upload, "<u4")
    return terms.phases["training"].from_steps((words - sum_of_streams([seed], words.size)).view(np.int32))


def test_the_pages_vectors(new_tab):
    found = new_tab().run(
        """async ([vectors, pem]) => {
          const names = ["hashing", "keys", "sealing", "uploads"];
          const all = Object.assign({}, ...(await Promise.all(names.map((n) => import(`/task_builder/${n}.js`)))));
          const encoded = (text) => new TextEncoder().encode(text);
          const digest = await all.sha256(encoded(vectors.terms));
          const runs = [{ offset: 0, size: 5, norm: vectors.norm, step: vectors.step }];
          const sealed = Uint8Array.from(atob(vectors.sealed), (byte) => byte.charCodeAt(0));
          const suite = await all.loadSuite();
          const recipientKey = await suite.kem.deserializePrivateKey(all.fromHex(vectors.x25519_private));
          const info = encoded(`task_builder/seed/1/${digest}/training/7`);
          const [enc, ciphertext] = [sealed.slice(0, 32), sealed.slice(32)];
          const seed = new Uint8Array(await suite.open({ recipientKey, enc, info }, ciphertext));
          const upload = all.bounded(Float32Array.from(vectors.program_gives), runs);
          const result = await all.resultOf(upload, { seed, sealed, runs });
          const isSigned = await all.isSigned(digest, vectors.signature, all.signingKeys(pem));
          return [digest, isSigned, [...seed], JSON.parse(new TextDecoder().decode(result))];
        }""",
        [VECTORS, PUBLIC],
    )
    result = {"upload": VECTORS["upload"], "seed": VECTORS["sealed"]}
    assert found == [VECTORS["digest"], True, list(bytes.fromhex(VECTORS["seed"])), result]


def test_python_unmasks_the_bounded_upload_and_a_round_is_sealed_once(gateway, new_tab, program):
    terms = TaskTerms.from_json(offer(gateway, program))
    keys = "\ufeff" + (public_pem(STRANGER.public_key()).decode() + PUBLIC).replace("\n", "\r\n")
    tab = new_tab().start(keyholderKeys=keys).agree()
    gateway.invite(1)
    tab.until("result")
    tab.page.reload()
    tab.start(keyholderKeys=keys, token="an.other.token").until("joined")
    gateway.invite(1, shift=1)
    gateway.invite(1)
    tab.until("result")
    assert len(tab.events("declined")) == 1 and gateway.results[0] == gateway.results[1]
    made = DeviceClient(program).run(gateway.first_broadcast, {"x": X, "y": Y})
    found = unmasked(gateway.results[0], terms)
    np.testing.assert_allclose(found, terms.phases["training"].bounded(made, None), atol=1e-5)
    assert 0.000999 < np.linalg.norm(found[:10]) <= 0.001

    # The zeros that stand in for a worker that has failed are masked too.
    tab.break_worker("play")
    gateway.invite(2)
    tab.until("result", 2)
    assert not unmasked(gateway.results[2], terms).any()


def test_a_pinned_device_fetches_no_program_of_a_task_that_it_cannot_trust(gateway, new_tab, program):
    tab = new_tab()

    def refuses(message, blobs=1):
        """The first blob is the terms, and the second is program.json."""
        gateway.requests.clear()
        assert message in tab.run(JOIN, {"keyholderKeys": PUBLIC, "limits": {"allowNoGuarantee": True}})
        assert gateway.requests == ["job"] + ["blobs"] * blobs

    offer(gateway, program)
    signature = gateway.job["job_data"]["training"].pop("signature")
    refuses("has signed")
    offer(gateway, program, rounds=999)
    gateway.job["job_data"]["training"]["signature"] = signature
    refuses("has signed")
    for changes in ({"signer": STRANGER}, {"population_name": "another"}):
        offer(gateway, program, **changes)
        refuses("has signed")
    offer(gateway, program, encoding="FLOAT32", secure_aggregation=None)
    refuses("sends nothing unmasked")
    gateway.offer(program, guarantee=False)
    refuses("sends nothing unmasked", blobs=0)
    for run in ({"step": 0.3}, {"step": None}, {"step": 2.0**-30}, {"offset": 11}, {"stddev": "1"}):
        offer(gateway, program, run=run)
        refuses("terms.json is damaged")
    for changes in ({"encoding": "FLOAT32"}, {"run": {"size": 1}}):
        offer(gateway, program, **changes)
        refuses("disagree about secure aggregation", blobs=2)
    assert tab.stored("tasks") == 0


def test_a_secure_task_needs_keys_and_a_lack_of_them_is_never_taken_for_none(gateway, new_tab, program):
    tab = new_tab()
    for keys in ("", None, [PUBLIC], public_pem(OPENING.public_key()).decode()):
        assert "no public Ed25519 key" in tab.run(JOIN, {"keyholderKeys": keys})
        with pytest.raises(Exception, match="no public Ed25519 key"):
            tab.start(keyholderKeys=keys)
    assert not gateway.requests
    offer(gateway, program)
    assert "give its keyholder's keyholderKeys" in tab.run(JOIN, {})
    offer(gateway, program, secure_aggregation=None)
    assert "disagree about secure aggregation" in tab.run(JOIN, {})
    assert "task" not in gateway.requests
