"""Fetching one URL. The token cache remembers a row that was dropped, so a server's bad moment must not drop one."""

import http.client
import ssl
import time
import urllib.request
from urllib.error import HTTPError, URLError

_SECONDS = 60  # of one attempt
PAUSES = (1.0, 4.0)  # seconds before each further attempt
_BUSY = (408, 429, 500, 502, 503, 504)
_BREAKS = (ConnectionResetError, ConnectionAbortedError, BrokenPipeError, ssl.SSLEOFError, http.client.IncompleteRead)


def download(url: str, limit: int) -> bytes:
    """Stops reading once it has more than `limit` bytes. Raises what urllib raised last."""
    for pause in PAUSES:
        try:
            return _once(url, limit)
        except Exception as error:
            if not _may_pass(error):
                raise
        time.sleep(pause)
    return _once(url, limit)


def _once(url: str, limit: int) -> bytes:
    content, deadline = bytearray(), time.monotonic() + _SECONDS
    with urllib.request.urlopen(url, timeout=_SECONDS) as response:
        while len(content) <= limit and (block := response.read1(1 << 20)):
            content += block
            if time.monotonic() > deadline:
                raise TimeoutError(f"it takes more than {_SECONDS} seconds")
        if len(content) <= limit and response.length:  # `read1` takes a connection that breaks for the end
            raise http.client.IncompleteRead(bytes(content), response.length)
    return bytes(content)


def _may_pass(error: object) -> bool:
    """Not so a host that is unknown, refuses or keeps silent: lists of URLs have many, and each would cost the wait."""
    if isinstance(error, HTTPError):
        return error.code in _BUSY
    if isinstance(error, URLError):
        return _may_pass(error.reason)
    return isinstance(error, _BREAKS)
