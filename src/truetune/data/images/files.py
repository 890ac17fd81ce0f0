"""Load the bytes of an image from a path, a URL or a data URI, and decode them as an image viewer would."""

import hashlib
import io
import os
import re
import urllib.parse
import urllib.request
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from truetune.data.images.download import download
from truetune.data.read.record import RowError
from truetune.data.rows.values import type_name
from truetune.errors import one_line

MAX_BYTES = 64 << 20
MAX_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")  # Pillow would run a program for some others
_SCHEME = re.compile(r"([A-Za-z][\w+.-]*)://")


@dataclass(frozen=True)
class ImageFile:
    """An encoded image. One with a `path` is read again whenever it is needed, and any other keeps its `content`."""

    digest: str
    size: int
    path: str | None = None
    content: bytes | memoryview = b""

    def read(self) -> bytes:
        """Return the image's bytes. Raises RowError if they have changed since the digest was taken."""
        content = _read(Path(self.path)) if self.path else bytes(self.content)
        if _digest(content) != self.digest:
            raise RowError(f"the image {self.path} has changed since the run began")
        return content


def find(
    value: Any, folder: Path, may_fetch: bool, note_path: Callable[[str], None] = lambda _: None
) -> tuple[ImageFile, str]:
    """Return the image that a cell refers to, and its name for error messages.

    Relative paths start at `folder`. `note_path` is called with the absolute path of a local file before it is read.
    """
    while isinstance(value, dict):
        value = next((value[key] for key in ("bytes", "url", "path", "src") if value.get(key)), None)
    path = None
    name = "an image"
    if isinstance(value, bytes):
        content = value
    elif not isinstance(value, str) or not value.strip():
        raise RowError(
            f"an image must be a path, bytes or a data URI, not {'empty' if value == '' else type_name(value)}"
        )
    elif value[:5].lower() == "data:":
        content = _read_data_uri(value)
    elif _is_remote(value):
        content = _fetch(value, may_fetch)
        name = f"the image {_without_secrets(value)}"
    else:
        path = _absolute_path(value, folder)
        note_path(path)
        content = _read(Path(path))
        name = f"the image {path}"
    return ImageFile(_digest(content), len(content), path, b"" if path else content), name


def decode(content: bytes, name: str = "an image", remark: Callable[[str], None] = lambda _: None) -> Any:
    """Return a Pillow image in RGB, rotated as its EXIF data says, and on white where it is transparent."""
    from PIL import Image, ImageOps

    Image.init()
    try:
        formats = [image_format for image_format in _FORMATS if image_format in Image.OPEN]
        image: Any = Image.open(io.BytesIO(content), formats=formats)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if getattr(image, "is_animated", False) and image.format != "MPO":
            remark("only the first frame of an animated image is used")
        image = ImageOps.exif_transpose(image)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RowError(f"{name} has more pixels than the limit of {MAX_PIXELS:,}") from None
    except Image.UnidentifiedImageError:
        raise RowError(f"{name} is broken, or is none of {', '.join(_FORMATS)}") from None
    except Exception as error:
        raise RowError(f"{name} is broken: {one_line(error)}") from None
    if image.mode.startswith("I;16"):  # Pillow would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise RowError(f"{name} has 32 bits a pixel, so its value range is undefined. Save it with 8 or 16")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def silence_pillow() -> None:
    """Suppress Pillow's warning about very large images, which `decode` rejects with an error of its own."""
    from PIL import Image

    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def _is_remote(location: str) -> bool:
    scheme = _SCHEME.match(location)
    return scheme is not None and scheme[1].lower() != "file"


def _absolute_path(location: str, folder: Path) -> str:
    """Resolve a path or a file:// URL against `folder`."""
    if _SCHEME.match(location):
        location = urllib.request.url2pathname(urllib.parse.urlsplit(location).path)
    return str((folder / os.path.expanduser(location)).absolute())  # noqa: PTH111


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise RowError(f"there is no image file {path}")
        if path.stat().st_size > MAX_BYTES:
            raise RowError(f"the image {path} is larger than the limit of {MAX_BYTES >> 20} MiB")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise RowError(f"the image {str(path)[:200]} cannot be read: {getattr(error, 'strerror', error)}") from None


def _read_data_uri(uri: str) -> bytes:
    """Return the bytes that a `data:` URI contains."""
    try:
        # Without a host, urllib would parse the URI for one, and keep the whole image in the parser's cache.
        request = urllib.request.Request(uri, origin_req_host="")
        # Unlike `urlopen`, the handler alone ignores proxy settings.
        return urllib.request.DataHandler().data_open(request).read()
    except ValueError as error:
        raise RowError(f"an image's data URI is not valid base64, or lacks the comma before it: {error}") from None


def _fetch(url: str, may_fetch: bool) -> bytes:
    shown = _without_secrets(url)
    if not url.lower().startswith(("http://", "https://")):
        raise RowError(f"the image {shown} is at an address that is not http or https. Download it, and give its path")
    if not may_fetch:
        raise RowError(f"the image {shown} is at a URL, and nothing is fetched unless vision.fetch is true")
    try:
        content = download(url, MAX_BYTES)
    except Exception as error:
        raise RowError(f"the image {shown} cannot be fetched: {one_line(error)}") from None
    if len(content) > MAX_BYTES:
        raise RowError(f"the image {shown} is larger than the limit of {MAX_BYTES >> 20} MiB")
    return content


def _without_secrets(url: str) -> str:
    """Return a URL for messages, without its credentials and its query string."""
    return re.sub(r"(?<=://)[^/]*@", "", url.partition("?")[0])[:200]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
