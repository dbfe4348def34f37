"""Google Cloud Storage, through Google's client library. Each call has a time-out, and is retried."""

import base64
import functools
import gzip
import importlib
import io
import os
import zlib
from collections.abc import Callable
from typing import Any

from task_builder.support.diagnostics import InputError, TaskBuilderError, error, printable
from task_builder.support.storage import credentials, retrying
from task_builder.support.storage.places import BucketPath
from task_builder.support.storage.retrying import PassingError, Result

ABSENT = 0  # As a generation: there must be no such object.
# urllib3 applies the connect time-out to the whole of a request's sending. So requests are kept small, and each
# gets the time that it needs on a slow link.
CHUNK_BYTES = 2 << 20
SLOWEST_BYTES_PER_SECOND = 20_000
_SIGN_IN = (
    f"run `gcloud auth application-default login`, or set {credentials.STORAGE_TOKEN} to an access token"
)


def require_library() -> Any:
    try:
        return importlib.import_module("google.cloud.storage")
    except ImportError:
        help = 'install it with `pip install "google-cloud-storage>=3"`, which is the extra task_builder[gcs]'
        raise TaskBuilderError.of("gs:// URLs need Google's storage library", help) from None


class Gcs:
    """Contacts nothing, and looks for no credentials, until it is first used."""

    @functools.cached_property
    def _client(self) -> Any:
        library = require_library()
        import google.auth.credentials
        import google.auth.exceptions
        import google.oauth2.credentials

        if os.environ.get("STORAGE_EMULATOR_HOST"):
            identity: Any = google.auth.credentials.AnonymousCredentials()
        elif token := credentials.token_from(credentials.STORAGE_TOKEN):
            identity = google.oauth2.credentials.Credentials(token)
        else:
            try:
                identity = credentials.default_storage_credentials()
            except google.auth.exceptions.GoogleAuthError:
                raise TaskBuilderError.of("found no credentials for gs:// URLs", _SIGN_IN) from None
        return library.Client(project=None, credentials=identity)

    def sign_in(self) -> None:
        """Fails now if there is no library or there are no credentials."""
        _ = self._client

    def find(self, place: BucketPath) -> Any:
        """The object's Blob, or None."""
        if not place.name:
            return None
        bucket = self._client.bucket(place.bucket)
        return _call("read", place, lambda **limits: bucket.get_blob(place.name, **limits))

    def find_below(self, place: BucketPath, most: int) -> list[Any]:
        client, prefix = self._client, f"{place.name}/" if place.name else ""
        return _call(
            "list",
            place,
            lambda **limits: list(client.list_blobs(place.bucket, prefix=prefix, max_results=most, **limits)),
        )

    def download(self, blob: Any, limit: int) -> bytes | None:
        """The content, with any Content-Encoding undone, or None if it has more than `limit` bytes."""
        place, checksum, encoding = (
            BucketPath(blob.bucket.name, blob.name),
            blob.crc32c,
            blob.content_encoding,
        )
        if blob.size > limit:
            return None

        def attempt(**limits: Any) -> bytes:
            # As stored, since that is what the checksum covers and what the size bounds.
            version = blob.bucket.blob(blob.name, generation=blob.generation)
            # A listing leaves the checksum out for an object under a customer-managed key.
            expected = (
                checksum or blob.bucket.get_blob(blob.name, generation=blob.generation, **limits).crc32c
            )
            stored = version.download_as_bytes(raw_download=True, checksum=None, **limits)
            if crc32c(stored) != expected:
                raise _damaged("read", place)
            return stored

        stored = _call("read", place, attempt)
        data = gunzip(stored, limit + 1) if encoding == "gzip" else stored
        if data is None:
            message = f"{printable(str(place))} has Content-Encoding: gzip, but is not sound gzip"
            raise InputError.of(message, "upload it again")
        return data if len(data) <= limit else None

    def upload(self, place: BucketPath, data: bytes, *, generation: int | None = None) -> bool:
        """With a `generation`, writes only over that one. False if it was refused, perhaps only on a retry."""
        from google.api_core.exceptions import PreconditionFailed

        bucket, checksum = self._client.bucket(place.bucket), crc32c(data)
        size = len(data) if len(data) <= CHUNK_BYTES else None  # Told a size, it may send all in one request.

        def attempt(**limits: Any) -> bool:
            blob = bucket.blob(place.name, chunk_size=CHUNK_BYTES)
            blob.crc32c = checksum  # Sent ahead of the data, so that a damaged object never comes to exist.
            try:
                blob.upload_from_file(
                    io.BytesIO(data),
                    size=size,
                    content_type="application/octet-stream",
                    checksum=None,
                    if_generation_match=generation,
                    **limits,
                )
            except PreconditionFailed:
                found = bucket.get_blob(place.name, **limits)
                if generation in (None, found.generation if found else ABSENT):  # A policy can answer so too.
                    message = f"cannot write {printable(str(place))}: storage answered with status 412"
                    raise PassingError.of(message) from None
                return False
            if blob.crc32c != checksum:
                raise _damaged("write", place)
            return True

        return _call("write", place, attempt, bytes_at_once=min(len(data), CHUNK_BYTES))

    def remove(self, place: BucketPath, *, generation: int | None = None) -> None:
        def attempt(**limits: Any) -> None:
            if blob := self._client.bucket(place.bucket).get_blob(place.name, **limits):
                blob.delete(if_generation_match=generation, **limits)

        _call("remove", place, attempt)


def crc32c(data: bytes) -> str:
    import google_crc32c

    return base64.b64encode(google_crc32c.Checksum(data).digest()).decode()


def _damaged(verb: str, place: BucketPath) -> PassingError:
    return PassingError.of(f"cannot {verb} {printable(str(place))}: its checksum does not match")


def _call(verb: str, place: BucketPath, call: Callable[..., Result], *, bytes_at_once: int = 0) -> Result:
    import urllib3
    from google.api_core.exceptions import GoogleAPICallError
    from google.auth.exceptions import GoogleAuthError, TransportError

    failed = f"cannot {verb} {printable(str(place))}"
    timeout = tuple(seconds + bytes_at_once / SLOWEST_BYTES_PER_SECOND for seconds in retrying.TIMEOUT)

    def attempt() -> Result:
        try:
            return call(timeout=timeout, retry=None)
        except GoogleAPICallError as failure:
            status = int(failure.code or 0)
            if status == 400 and "crc32c" in str(failure).lower():
                raise _damaged(verb, place) from None
            if status == 404:
                raise InputError.of(f"{failed}: it, or its bucket, does not exist") from None
            kind = PassingError if status in retrying.PASSING_STATUSES else TaskBuilderError
            help = f"check the account's rights, or {_SIGN_IN}" if status in (401, 403) else ""
            raise kind(error(f"{failed}: storage answered with status {status}", help)) from None
        except (OSError, urllib3.exceptions.HTTPError, TransportError) as failure:
            raise PassingError.of(f"{failed}: {printable(retrying.root_cause(failure))}") from None
        except GoogleAuthError:
            raise TaskBuilderError.of(f"{failed}: the credentials were refused", _SIGN_IN) from None

    return retrying.with_retries(attempt)


def gunzip(data: bytes, most: int) -> bytes | None:
    """Up to `most` bytes of the content, or None if this is not sound gzip."""
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(most)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return None
