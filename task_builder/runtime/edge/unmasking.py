"""The root's part in secure aggregation: from a round's masked sum to a sum with both parties' noise."""

import base64
import dataclasses
import http.client
import io
import json
import logging
import pathlib
import ssl
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ..device.terms import TaskTerms
from ..files import write_private
from ..round.graphs import TRAINING
from ..secure.masks import WORD
from ..secure.noise import round_noise
from ..server import layout
from ..server.errors import JobError, Refused, reading_ledger, shown
from ..server.ledger import Ledger
from ..server.replies import Arrays
from ..server.rounds import Gathered

T = TypeVar("T")

MEMORY = f"{layout.BESIDE_THE_GRAPHS}noise"  # In a checkpoint: the root's noise of earlier rounds.
SPOILED = "secure_aggregation/spoiled"
_DIGEST = "terms.sha256"
_ANSWER_SECONDS, _SIGNATURE_BYTES = 120, 64

_log = logging.getLogger(__name__)


class KeyholderAway(Exception):
    """Its message is what the round waits for."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Or the keyholder could have the root fetch the operator's own pages."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class KeyholderClient:
    """Each side knows the other by one certificate, so no authority can stand in for either."""

    def __init__(self, url: str, certificate: pathlib.Path, identity: pathlib.Path) -> None:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.minimum_version = False, ssl.TLSVersion.TLSv1_3
        for path, load in ((certificate, tls.load_verify_locations), (identity, tls.load_cert_chain)):
            try:
                load(path)
            except OSError as failure:
                raise JobError(f"cannot read the certificate in {path}: {failure.strerror}") from None
        self._url = url.rstrip("/")
        self._opener = urllib.request.build_opener(urllib.request.HTTPSHandler(context=tls), _NoRedirects)

    def ask(self, route: str, fields: Mapping[str, Any], size: int) -> bytes:
        """For an answer of `size` bytes. Raises KeyholderAway if waiting may help, and JobError if not."""
        try:
            with self._opener.open(
                f"{self._url}/{route}", json.dumps(fields).encode(), _ANSWER_SECONDS
            ) as reply:
                answer = reply.read(size + 1)
                if reply.length and len(answer) <= size:
                    raise http.client.IncompleteRead(answer, reply.length)
        except urllib.error.HTTPError as refusal:
            if refusal.code == 404:
                raise KeyholderAway(f"the keyholder to approve the terms {fields['digest'][:16]}") from None
            reason = ascii(refusal.read(300).decode(errors="replace"))
            if refusal.code == 409:
                raise Refused(f"the keyholder refuses: {reason}") from None
            raise KeyholderAway(f"the keyholder, which fails with {reason}") from None
        except (OSError, http.client.HTTPException) as failure:
            reason = shown(getattr(failure, "reason", failure))
            raise KeyholderAway(f"the keyholder at {self._url}, which cannot be reached: {reason}") from None
        if len(answer) != size:
            raise JobError(f"the keyholder's answer does not have the {size:,} bytes that it should")
        return answer


@dataclasses.dataclass(frozen=True)
class MaskedRound:
    phase: str
    round: int
    invited: Sequence[str]
    total: np.ndarray
    seeds: Sequence[bytes]


class Unmasker:
    """`patiently` calls its argument until that no longer raises KeyholderAway."""

    def __init__(
        self,
        terms: TaskTerms,
        ledger: Ledger,
        keyholder: KeyholderClient,
        patiently: Callable[[Callable[[], bytes]], bytes],
    ) -> None:
        self._terms, self._keyholder, self._patiently = terms, keyholder, patiently
        self._path, noted = ledger.folder / layout.MASKED, ledger.folder / _DIGEST
        has_begun = ledger.rounds_done or self._path.exists()
        if has_begun and noted.exists() and noted.read_text() != terms.digest:
            raise Refused(
                "this task began with other terms than this build's, and its keyholder knows it by those; "
                "upload the bundle that began it"
            )
        write_private(noted, terms.digest.encode())
        self.signature = self._ask("signature", _SIGNATURE_BYTES).hex()

    def _ask(self, route: str, size: int, **fields: Any) -> bytes:
        return self._patiently(
            lambda: self._keyholder.ask(route, {"digest": self._terms.digest, **fields}, size)
        )

    def store(self, masked: MaskedRound) -> MaskedRound:
        """Before the keyholder is asked. It answers a round once, so after a restart it must be asked the same."""
        fields = {
            **vars(masked),
            "total": None,
            "seeds": [base64.b64encode(each).decode() for each in masked.seeds],
        }
        np.savez(
            file := io.BytesIO(),
            total=masked.total,
            fields=np.frombuffer(json.dumps(fields).encode(), np.uint8),
        )
        write_private(self._path, file.getvalue())
        return masked

    def stored(self, phase: str, number: int) -> MaskedRound | None:
        if not self._path.exists():
            return None
        with reading_ledger(self._path, "restore it"), np.load(self._path) as file:
            fields = json.loads(file["fields"].tobytes())
            seeds = [base64.b64decode(each) for each in fields["seeds"]]
            masked = MaskedRound(**fields | {"total": file["total"], "seeds": seeds})
        return masked if (masked.phase, masked.round) == (phase, number) else None

    def unmasked(
        self, masked: MaskedRound, state: Arrays, unpack: Callable[[np.ndarray], Arrays]
    ) -> Gathered:
        assert self._terms.secure_aggregation
        own, trains = self._terms.phases[masked.phase], masked.phase == TRAINING
        # Their order would say who was slow.
        seeds = [base64.b64encode(each).decode() for each in sorted(masked.seeds)]
        size = WORD.itemsize * own.size
        answer = self._ask("unmask", size, phase=masked.phase, round=masked.round, seeds=seeds)
        noise, memory = round_noise(
            self._terms.secure_aggregation, own, state.get(MEMORY), masked.round - 1 if trains else 0
        )
        # The noise comes before anything is decoded or checked. The keyholder knows all the rest of this sum but the
        # devices' part, so it could place it at a wrap or at a limit, and read an exact bit from the model.
        total = own.from_steps((masked.total - np.frombuffer(answer, WORD) + noise).astype(np.int32))
        spoiled = [
            each for each in own.bounds if not np.linalg.norm(total[each.run]) <= (each.longest_sum or 0)
        ]
        for bound in spoiled:
            total[bound.run] = 0
        if spoiled:
            _log.warning(
                f"a sum of {masked.phase} round {masked.round} is longer than honest devices and the noise allow, so "
                "it counts as zero: a device, or the keyholder, has not kept to the protocol"
            )
        return Gathered(
            unpack(total.astype(np.float32)),
            masked.invited,
            own_metrics={SPOILED: 1.0} if spoiled else {},
            is_noised=True,
            is_spoiled=bool(spoiled),
            kept={MEMORY: memory} if memory.shape[1] else {},
        )
