"""URLs, and input past the stated limits."""

import functools
import gzip
import http.server
import json
import struct
import threading
import time
import tracemalloc
import zlib
from fractions import Fraction

import numpy as np
import pytest

import omniweave as ow
from omniweave.demo.data import write_video
from omniweave.processing import files, media, urls
from tests.builders import chat, write_jsonl


@pytest.fixture
def server(media, monkeypatch):
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if self.path.startswith("/flaky") and requests.count(self.path) > 1:
                self.path = "/wide.png"
            if self.path not in ("/silent", "/endless", "/drip", "/short"):
                return super().do_GET()
            self.send_response(200)
            if self.path == "/short":
                self.send_header("Content-Length", "99")
            self.end_headers()
            for _ in range(0 if self.path == "/short" else 40):
                self.wfile.write({"/silent": b"", "/endless": bytes(2**19), "/drip": b"x"}[self.path])
                time.sleep(0.05)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    running = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=media))
    running.handle_error = lambda *_: None
    threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
    yield f"http://127.0.0.1:{running.server_port}", requests
    running.shutdown()


def test_urls_are_fetched_only_when_allowed_and_only_once(qwen_processor, server, media, tmp_path):
    url, requests = server
    data = write_jsonl(
        tmp_path / "data.jsonl", [chat("<image>", "A", images=[f"{url}/{each}"]) for each in ("wide.png", "flaky 1")]
    )
    with pytest.raises(ow.DataError, match="only with allow_urls"):
        ow.load_conversations(data)
    assert requests == []
    with pytest.raises(ow.DataError, match=r"(?s)1 bad row.*line 2: .*cannot fetch .*404"):
        ow.load_conversations(data, allow_urls=True)
    dataset = ow.load_conversations(data, allow_urls=True)
    assert sorted(requests) == ["/flaky%201", "/flaky%201", "/wide.png"]
    expected = qwen_processor.encode([chat("<image>", "A", images=[str(media / "wide.png")])] * 2, False)
    assert qwen_processor.encode(list(dataset), False)["pixel_values"].equal(expected["pixel_values"])
    with pytest.raises(ow.DataError, match="only with allow_urls"):
        ow.load_conversations(data)
    stream = ow.load_conversations(data, streaming=True, allow_urls=True)
    assert next(stream.read())[2].media[0].source == (media / "wide.png").read_bytes()


@pytest.mark.parametrize(
    ("path", "cause"),
    [("silent", "timed out"), ("endless", "limit of 1 MiB"), ("drip", "longer than"), ("short", "early")],
)
def test_a_download_is_bounded_in_time_and_size(server, monkeypatch, path, cause):
    monkeypatch.setattr(urls, "MAX_DOWNLOAD_BYTES", 2**20)
    monkeypatch.setattr(
        urls, *(("SILENCE_SECONDS", 0.3) if path == "silent" else ("TOTAL_SECONDS", 0.3 if path == "drip" else 99))
    )
    with pytest.raises(ow.DataError, match=cause):
        ow.load_conversations([chat("<image>", "A", images=[f"{server[0]}/{path}"])], allow_urls=True)


@pytest.mark.parametrize("opening", [b'{"messages": "', b'[{"messages": "'])
def test_a_row_past_the_limit_is_refused_without_being_read(tmp_path, monkeypatch, opening):
    monkeypatch.setattr(files, "MAX_ROW_BYTES", 2**20)
    (path := tmp_path / "data.json.gz").write_bytes(gzip.compress(opening) + gzip.compress(b"a" * 2**20) * 200)
    tracemalloc.start()
    with pytest.raises(ow.DataError, match=r"line 1: .*limit of 1 MiB"):
        list(files.read_rows(str(path)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * 2**20


def test_text_and_nesting_have_limits():
    nested = json.loads('{"a":' * 70 + "1" + "}" * 70)
    rows = [chat("a" * 8_000_001, "A"), chat("Q", "A", tools=[{"name": "f", "parameters": nested}])]
    with pytest.raises(ow.DataError, match=r"(?s)row 1: .*limit is 8,000,000.*row 2: .*limit of 64 levels"):
        ow.load_conversations(rows)


def test_pixels_and_duration_are_refused_from_the_header(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    for side in (13_100, 100_000):
        header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
        with pytest.raises(ow.DataError, match="limit"):
            media.image_size(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    with pytest.raises(ow.DataError, match="limit is 6"):
        media.audio_header(media.encode_wav(np.zeros(25_000), 1))
    write_video(tmp_path / "v.mp4", np.zeros((2, 16, 16, 3), np.uint8), Fraction(1, 20_000))
    with pytest.raises(ow.DataError, match="limit is 6"):
        media.video_header(str(tmp_path / "v.mp4"))
