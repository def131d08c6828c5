"""HTTP to the server that an entry of the precisions names. The key goes there and nowhere else."""

import os
from typing import Any
from urllib.parse import urlsplit

import urllib3

from constrain.errors import ModelError, UsageError

KEY_VARIABLE = "CONSTRAIN_API_KEY"
CONNECTIONS = 8

_TIMEOUT = urllib3.Timeout(connect=10, read=600)
_RETRY = urllib3.Retry(
    total=None,
    connect=2,
    read=2,
    other=0,
    status=6,
    status_forcelist=(408, 409, 429, *range(500, 600)),
    allowed_methods=None,
    backoff_factor=0.5,
    backoff_jitter=0.5,
    retry_after_max=120,
    raise_on_status=False,
)
_OF_THE_REQUEST = (400, 413, 422, 500)
"""Statuses after which another case may still be answered."""


class Refused(Exception):
    """The server would not answer one request."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def check_url(url: str) -> None:
    """The URL is written into the reports, so it must hold no secret. Nor is it quoted here."""
    try:
        parts = urlsplit(url)
        is_plain = parts.hostname and parts.port != 0 and "@" not in parts.netloc and not parts.query
    except ValueError:
        is_plain = False
    if not is_plain:
        raise UsageError(
            f"a server's URL is http://HOST:PORT/v1, maybe with #MODEL after it; a key goes in {KEY_VARIABLE}"
        )


class Client:
    def __init__(self, url: str) -> None:
        self._base, self._key = url.rstrip("/"), os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"{KEY_VARIABLE} must be printable ASCII")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._pool = urllib3.PoolManager(
            headers=headers, maxsize=CONNECTIONS, timeout=_TIMEOUT, retries=_RETRY
        )

    def ask(self, path: str, body: Any = None) -> bytes:
        """The body of the response. It raises `ModelError` where no further request would fare better."""
        method = "GET" if body is None else "POST"
        try:
            response = self._pool.request(method, self._base + path, json=body, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            reason = getattr(error, "reason", error)
            raise ModelError(self._without_key(f"{self._base} does not answer: {reason}")) from None
        if response.status == 200:
            return response.data
        said = " ".join(self._without_key(response.data.decode(errors="replace")).split())
        message = f"the server answered {path} with {response.status}: {said:.300}"
        if body is not None and response.status in _OF_THE_REQUEST:
            raise Refused(response.status, message)
        raise ModelError(message + f"; set {KEY_VARIABLE}" * (response.status in (401, 403)))

    def close(self) -> None:
        self._pool.clear()

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[the key]") if self._key else text
