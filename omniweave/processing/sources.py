"""Turn whatever a row gives for a media file into a path or bytes."""

import base64
import io
import os
import re
import unicodedata
import urllib.request
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from omniweave.errors import DataError
from omniweave.processing.conversation import Source
from omniweave.processing.media import encode_wav, to_rgb

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")

Fetch = Callable[[str], Source]


@dataclass(frozen=True)
class SourceResolver:
    folder: str  # relative paths start here
    fetch: Fetch | None = None  # web URLs are refused without it

    def resolve(self, value: Any, kind: str) -> Source:
        if isinstance(value, bytes):
            return value
        if isinstance(value, str | os.PathLike):
            return self._resolve_text(os.fspath(value))
        if isinstance(value, Image.Image):
            return _encode_png(value)
        if isinstance(value, Mapping):
            return self._resolve_mapping(value, kind)
        if kind == "audio":
            raise DataError('audio must be a path, bytes, or {"array": samples, "sampling_rate": rate}')
        if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim in (2, 3):
            return _encode_png(Image.fromarray(value))
        raise DataError(f"{kind} must be a path or bytes, not {type(value).__name__}")

    def _resolve_mapping(self, value: Mapping[str, Any], kind: str) -> Source:
        if kind == "audio" and value.get("array") is not None:
            if not isinstance(value.get("sampling_rate"), int | np.integer):
                raise DataError("an audio array needs a whole number in `sampling_rate`")
            return encode_wav(np.asarray(value["array"]), int(value["sampling_rate"]))
        if isinstance(value.get("data"), str):
            return _decode_base64(value["data"].rpartition(",")[2])
        for key in ("bytes", "path", "url"):
            if value.get(key):
                return self.resolve(value[key], kind)
        raise DataError(f"this {kind} has no `path`, `bytes` or `url`")

    def _resolve_text(self, text: str) -> Source:
        if text.startswith("data:"):
            return _decode_base64(text.partition(",")[2])
        if not text or "\0" in text:
            raise DataError(f"{text!r} is not a file name")
        scheme = _SCHEME.match(text)
        if scheme is None:
            return self._find(os.path.expanduser(text))
        if scheme[1].lower() == "file":
            return self._resolve_text(urllib.request.url2pathname(text[scheme.end() :]))
        if scheme[1].lower() not in ("http", "https"):
            raise DataError(f"{text} is a URL, but not http or https: download it and give its path")
        if self.fetch is None:
            raise DataError(f"{text} is a URL, and URLs in a dataset are fetched only with allow_urls")
        return self.fetch(text)

    def _find(self, name: str) -> str:
        """Windows writes backslashes, and macOS stores Korean and accented names decomposed."""
        slashed = name.replace("\\", "/")
        spellings = dict.fromkeys([name, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))])
        paths = [os.path.abspath(os.path.join(self.folder, each)) for each in spellings]
        return next(filter(os.path.exists, paths), paths[0]) if len(paths) > 1 else paths[0]


def _decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise DataError(f"inline media is not valid base64: {error}") from error


def _encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    to_rgb(image).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
