"""Headers and decoders for images, audio and video. Each decoder returns exactly what its header promised."""

import contextlib
import functools
import io
import math
import os
import re
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import av
import numpy as np
import torch
import torchaudio
import xxhash
from av.video.reformatter import VideoReformatter
from PIL import ExifTags, Image, ImageOps

from omniweave.errors import DataError
from omniweave.processing.conversation import Source

T = TypeVar("T")

MAX_PIXELS = 170_000_000
MAX_SECONDS = 6 * 3600
# A decoded stream may fall this far short of its header before the file counts as cut off.
_SHORTFALL_SECONDS = 0.5
_RANGE = re.compile(r"#bytes=(\d{1,18})\+(\d{1,18})$")


def byte_range(path: str, offset: int, size: int) -> str:
    """The source for a medium that lies inside a larger file."""
    return f"{path}#bytes={offset}+{size}"


def file_stamp(path: str) -> tuple[int, int]:
    """Changes when the file does, or when it appears."""
    try:
        status = os.stat(_RANGE.sub("", path))
    except OSError:
        return -1, -1
    return status.st_size, status.st_mtime_ns


def _cached_per_file(read: Callable[[Source], T]) -> Callable[[Source], T]:
    cached = functools.lru_cache(4096)(lambda path, stamp: read(path))
    return functools.wraps(read)(
        lambda source: cached(source, file_stamp(source)) if isinstance(source, str) else read(source)
    )


@contextlib.contextmanager
def _reading(source: Source, kind: str) -> Iterator[Any]:
    name = source if isinstance(source, str) else f"({len(source)} inline bytes)"
    try:
        if isinstance(source, str):
            if not os.path.isfile(path := _RANGE.sub("", source)):
                raise DataError("no such file")
            if inside := _RANGE.search(source):
                source = np.fromfile(
                    path, np.uint8, min(int(inside[2]), os.path.getsize(path)), offset=int(inside[1])
                ).tobytes()
        yield Path(source) if isinstance(source, str) else io.BytesIO(source)
    except (OSError, ValueError, SyntaxError, EOFError, av.FFmpegError, Image.DecompressionBombError) as error:
        raise DataError(f"cannot read {kind} {name}: {getattr(error, 'strerror', None) or error}") from error


@contextlib.contextmanager
def _container(source: Source, kind: str, **options: str) -> Iterator[Any]:
    # A playlist disguised as media must not reach the network.
    options = {"protocol_whitelist": "file", **options}
    with _reading(source, kind) as file, av.open(file, "r", options=options) as container:
        yield container


@_cached_per_file
def content_digest(source: Source) -> str:
    digest = xxhash.xxh3_128()
    with _reading(source, "file") as file, open(file, "rb") if isinstance(file, Path) else file as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _check_pixels(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise DataError(f"it is {width} x {height} pixels, and the limit is {MAX_PIXELS:,}")


def _check_seconds(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise DataError(f"it lasts {seconds / 3600:.1f} hours, and the limit is {MAX_SECONDS // 3600}")


def _orientation(image: Image.Image) -> int:
    # The base class's method reads only the header; PNG's own decodes the image.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


@_cached_per_file
def image_size(source: Source) -> tuple[int, int]:
    """Height and width as the image is shown."""
    with _reading(source, "image") as file, Image.open(file) as image:
        _check_pixels(image.height, image.width)
        # Pillow reports a TIFF's size with its orientation already applied.
        sideways = _orientation(image) in (5, 6, 7, 8) and image.format != "TIFF"
        return (image.width, image.height) if sideways else (image.height, image.width)


def to_rgb(image: Image.Image) -> Image.Image:
    """What a viewer shows: upright, 8 bits a channel, transparency over white."""
    if _orientation(image) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def decode_image(source: Source) -> Image.Image:
    with _reading(source, "image") as file, Image.open(file) as image:
        _check_pixels(image.height, image.width)
        return to_rgb(image)


@dataclass(frozen=True)
class AudioHeader:
    samples: int
    rate: int

    def samples_at(self, rate: int) -> int:
        return -(-self.samples * rate // self.rate)


@_cached_per_file
def audio_header(source: Source) -> AudioHeader | None:
    """None when the file has no audio stream."""
    # Probing decodes pictures, and seconds of sound, which a WAV header makes needless.
    is_wav = isinstance(source, str) and source.lower().endswith(".wav")
    quick = {"max_probe_packets": "1", "max_size": "1024", "probesize": "2048"} if is_wav else {"skip_frame": "all"}
    with _container(source, "audio", **quick) as container:
        if not container.streams.audio:
            return None
        stream = container.streams.audio[0]
        if stream.cctx is None or not stream.cctx.rate:
            raise DataError("its audio codec is unknown")
        if stream.duration and container.format.name in ("wav", "flac"):
            samples = round(stream.duration * stream.time_base * stream.cctx.rate)
        else:
            samples = _count_packet_samples(container, stream)
        _check_seconds(samples / stream.cctx.rate)
        if samples <= 0:
            raise DataError("it holds no sound")
        return AudioHeader(samples, stream.cctx.rate)


def _count_packet_samples(container: Any, stream: Any) -> int:
    """Lossy formats only estimate their duration, so add up the packets, less the encoder's padding."""
    duration = padding = 0
    for packet in container.demux(stream):
        duration += packet.duration or 0
        if packet.has_sidedata("skip_samples"):
            padding += sum(struct.unpack_from("<II", bytes(packet.get_sidedata("skip_samples"))))
    return round(duration * stream.time_base * stream.cctx.rate) - padding


def require_audio_header(source: Source) -> AudioHeader:
    header = audio_header(source)
    with _reading(source, "audio"):
        if header is None:
            raise DataError("it has no audio stream")
    return header


@functools.lru_cache(16)
def _resampler(source_rate: int, rate: int) -> torch.nn.Module:
    # The filter bank grows with both rates over their common divisor, so an odd rate is nudged by at most 12 Hz.
    source_rate = source_rate if math.gcd(source_rate, rate) >= 25 else max(25, round(source_rate / 25) * 25)
    return torchaudio.transforms.Resample(
        source_rate, rate, resampling_method="sinc_interp_kaiser", lowpass_filter_width=32, rolloff=0.95
    )


def decode_audio(source: Source, rate: int, most: int | None = None) -> np.ndarray:
    """Mono float32 samples at `rate`: all of them, or the first `most`."""
    header = require_audio_header(source)
    length = min(most or header.samples_at(rate), header.samples_at(rate))
    needed = (length // rate + 2) * header.rate  # the resampler looks ahead
    with _container(source, "audio") as container:
        to_float, pieces, decoded = av.AudioResampler(format="flt"), [], 0
        for frame in container.decode(audio=0):
            for converted in to_float.resample(frame):
                pieces.append(converted.to_ndarray().reshape(converted.samples, -1).mean(axis=1))
                decoded += converted.samples
            if decoded >= needed:
                break
        if not pieces or min(needed, header.samples) - decoded > _SHORTFALL_SECONDS * header.rate:
            raise DataError(f"it ends after {decoded / header.rate:.1f} of {header.samples / header.rate:.1f} seconds")
        samples = np.concatenate(pieces)
        if not np.isfinite(samples).all():
            raise DataError("it holds samples that are not numbers")
    if header.rate != rate:
        samples = _resampler(header.rate, rate)(torch.from_numpy(samples)).numpy()
    return np.pad(samples[:length], (0, max(0, length - len(samples))))


def encode_wav(samples: np.ndarray, rate: int) -> bytes:
    """A mono WAV file from an array of samples, with channels on either axis."""
    if samples.ndim not in (1, 2) or samples.size == 0 or samples.dtype.kind not in "fi" or rate <= 0:
        raise DataError(f"cannot use a {samples.dtype} array of shape {samples.shape} at {rate} Hz as audio")
    if samples.dtype.kind == "i":
        # Arrow and JSON widen 16-bit samples to 64 bits.
        samples = samples / (2.0**15 if samples.dtype == np.int64 else -float(np.iinfo(samples.dtype).min))
    if samples.ndim == 2:
        samples = samples.mean(axis=int(np.argmin(samples.shape)))
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, np.float32)[None], format="flt", layout="mono")
    frame.sample_rate = rate
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="wav") as container:
        stream = container.add_stream("pcm_f32le", rate=rate, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])  # type: ignore[attr-defined]
    return buffer.getvalue()


@dataclass(frozen=True)
class VideoHeader:
    size: tuple[int, int]  # height and width as shown
    quarter_turns: int
    timestamps: np.ndarray  # of every frame, rising, in the stream's time base
    keyframes: tuple[int, ...]  # frame numbers; empty when the stream cannot be sought by timestamp
    seconds: float

    def evenly_spaced_frames(self, count: int) -> tuple[int, ...]:
        """The frames on screen at `count` even times from the first frame to the last."""
        stamps = self.timestamps
        times = np.linspace(stamps[0], stamps[-1], count)
        nearest = np.interp(times, stamps, np.arange(len(stamps))).round(6).round().astype(int)
        # Across a long gap in a variable-rate video the nearest frame may not have appeared yet.
        typical_gap = np.median(np.diff(stamps)) if len(stamps) > 1 else 0
        return tuple((nearest - (stamps[nearest] - times > typical_gap)).tolist())


@_cached_per_file
def video_header(source: Source) -> VideoHeader:
    """Frames are counted from the packets, since containers overstate them. One is decoded for the rotation."""
    with _container(source, "video") as container:
        if not container.streams.video or container.streams.video[0].cctx is None:
            raise DataError("it has no video stream that can be decoded")
        stream = container.streams.video[0]
        _check_pixels(stream.cctx.height, stream.cctx.width)
        _check_seconds((container.duration or 0) / av.time_base)
        first, packets = None, []
        for packet in container.demux(stream):
            first = first or next(iter(packet.decode()), None)
            if packet.size and not packet.is_discard:
                packets.append((packet.pts, packet.is_keyframe, packet.duration or 0))
        if first is None or not packets:
            raise DataError("it has no frames")
        frame_period = float(1 / (stream.average_rate or stream.guessed_rate or 25))
        keyframes: tuple[int, ...]
        if any(stamp is None for stamp, _, _ in packets):
            timestamps, keyframes, seconds = np.arange(len(packets)), (), len(packets) * frame_period
        else:
            packets.sort()
            timestamps = np.array([stamp for stamp, _, _ in packets])
            keyframes = tuple(number for number, (_, is_key, _) in enumerate(packets) if is_key)
            last_period = float(packets[-1][2] * stream.time_base) or frame_period
            seconds = float(int(timestamps[-1] - timestamps[0]) * stream.time_base) + last_period
            # Only these containers store presentation times and an index to seek by.
            keyframes = keyframes if any(name in container.format.name for name in ("mp4", "matroska")) else ()
        _check_seconds(seconds)
        width = max(1, round(first.width * (stream.sample_aspect_ratio or 1)))  # a DVD's pixels are not square
    turns = round(first.rotation / 90) % 4
    size = (width, first.height) if turns % 2 else (first.height, width)
    return VideoHeader(size, turns, timestamps, keyframes, seconds)


def decode_frames(source: Source, numbers: Sequence[int]) -> Iterator[np.ndarray]:
    """The upright RGB frames with these rising numbers."""
    header = video_header(source)
    with _container(source, "video") as container:
        stream = container.streams.video[0]
        wanted_stamps = set(header.timestamps[list(numbers)].tolist())

        def frames() -> Iterator[av.VideoFrame]:
            for packet in container.demux(stream):
                needed = not header.keyframes or packet.pts is None or packet.pts in wanted_stamps
                stream.cctx.skip_frame = "DEFAULT" if needed else "NONREF"
                yield from packet.decode()

        # PyAV's shared reformatter keeps threads, and a forked loader worker would wait for them forever.
        reformatter = VideoReformatter()
        decoded, frame, at = frames(), None, -1
        for number in numbers:
            keyframe = header.keyframes[max(0, bisect_right(header.keyframes, number) - 1)] if header.keyframes else 0
            if at + 1 < keyframe <= number:
                container.seek(int(header.timestamps[keyframe]), stream=stream)
                decoded = frames()
            while at < number and (following := next(decoded, None)) is not None:
                frame = following
                at = bisect_left(header.timestamps, frame.pts) if header.keyframes else at + 1  # type: ignore[type-var]
            if frame is None or (number - at) * header.seconds > _SHORTFALL_SECONDS * len(header.timestamps):
                raise DataError(f"it ends after {at + 1} of {len(header.timestamps)} frames")
            yield np.rot90(reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray(), header.quarter_turns)
