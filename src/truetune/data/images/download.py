"""Download one URL with retries. The token cache remembers dropped rows, so a transient error must not drop one."""

import http.client
import ssl
import time
import urllib.request
from urllib.error import HTTPError, URLError

_TIMEOUT_SECONDS = 60  # for one attempt
PAUSES = (1.0, 4.0)  # seconds before each further attempt
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_CONNECTION_ERRORS = (
    ConnectionResetError,
    ConnectionAbortedError,
    BrokenPipeError,
    ssl.SSLEOFError,
    http.client.IncompleteRead,
)


def download(url: str, limit: int) -> bytes:
    """Return the content of a URL, or raise the last attempt's error. Reading stops once it passes `limit` bytes."""
    for pause in PAUSES:
        try:
            return _download_once(url, limit)
        except Exception as error:
            if not _is_transient(error):
                raise
        time.sleep(pause)
    return _download_once(url, limit)


def _download_once(url: str, limit: int) -> bytes:
    content = bytearray()
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
        while len(content) <= limit:
            block = response.read1(1 << 20)
            if not block:
                break
            content += block
            if time.monotonic() > deadline:
                raise TimeoutError(f"it takes more than {_TIMEOUT_SECONDS} seconds")
        if len(content) <= limit and response.length:  # `read1` treats a broken connection as the end
            raise http.client.IncompleteRead(bytes(content), response.length)
    return bytes(content)


def _is_transient(error: object) -> bool:
    """Return whether a retry may succeed.

    A host that is unknown, refuses or times out is not retried: lists of URLs have many, and each would cost the wait.
    """
    if isinstance(error, HTTPError):
        return error.code in _TRANSIENT_STATUSES
    if isinstance(error, URLError):
        return _is_transient(error.reason)
    return isinstance(error, _CONNECTION_ERRORS)
