"""Fetch the media that a dataset gives by URL, once the user has allowed it."""

import http.client
import os
import tempfile
import time
import urllib.parse
import urllib.request
from pathlib import Path

import datasets
import xxhash

from omniweave.errors import DataError

MAX_DOWNLOAD_BYTES = 2**30
SILENCE_SECONDS, TOTAL_SECONDS = 30, 600


def download(url: str) -> bytes:
    deadline, content = time.monotonic() + TOTAL_SECONDS, bytearray()
    quoted = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
    try:
        with urllib.request.urlopen(quoted, timeout=SILENCE_SECONDS) as response:
            while len(content) + (response.length or 0) <= MAX_DOWNLOAD_BYTES:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it takes longer than the limit of {TOTAL_SECONDS} seconds")
                if not (block := response.read1(2**20)):
                    if response.length:
                        raise ConnectionError(f"it ended {response.length} bytes early")
                    return bytes(content)
                content += block
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DataError(f"cannot fetch {url}: {error}") from error
    raise DataError(f"cannot fetch {url}: it is larger than the limit of {MAX_DOWNLOAD_BYTES >> 20} MiB")


def download_once(url: str) -> str:
    """The path of its copy in the `datasets` cache."""
    path = Path(datasets.config.HF_DATASETS_CACHE, "omniweave", "downloads", xxhash.xxh3_128_hexdigest(url.encode()))
    if not path.exists():
        content = download(url)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(content)
        os.replace(partial.name, path)
    return str(path)
