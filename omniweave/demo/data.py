"""Questions about generated pictures, tones and clips, whose answers only the media gives away."""

import json
from pathlib import Path

import av
import numpy as np
from PIL import Image

from omniweave.processing.media import encode_wav

COLOURS = {"red": (220, 40, 40), "green": (40, 190, 60), "blue": (50, 70, 230), "yellow": (230, 220, 50)}
PITCHES = {"low": 200, "middle": 800, "high": 3000}
FADES = {"brighter": 1, "darker": -1}
QUESTIONS = {
    "image": "What colour is the square?",
    "audio": "How high is the tone?",
    "video": "Does the picture get brighter or darker?",
}
RATE = 16_000


def write_video(path: Path, frames: np.ndarray, fps: int, sound: np.ndarray | None = None) -> None:
    """H.264 from (time, height, width, 3) bytes, with an AAC track if given mono samples at RATE."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", rate=fps, options={"preset": "veryfast"})
        assert isinstance(video, av.VideoStream)
        video.cctx.height, video.cctx.width = frames.shape[1:3]
        if sound is not None:
            audio = container.add_stream("aac", rate=RATE, layout="mono")
            clip = av.AudioFrame.from_ndarray(sound.astype(np.float32)[None], format="fltp", layout="mono")
            clip.sample_rate, clip.pts = RATE, 0
            container.mux([*audio.encode(clip), *audio.encode(None)])
        for frame in frames:
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(video.encode(None))


def _write_image(stem: Path, random: np.random.Generator) -> tuple[Path, str]:
    answer, (top, left) = str(random.choice(list(COLOURS))), random.integers(0, 24, 2)
    pixels = random.integers(90, 160, (64, 64, 3), np.uint8)
    pixels[top : top + 40, left : left + 40] = COLOURS[answer]
    Image.fromarray(pixels).save(path := stem.with_suffix(".png"))
    return path, answer


def _write_audio(stem: Path, random: np.random.Generator) -> tuple[Path, str]:
    answer, times = str(random.choice(list(PITCHES))), np.arange(random.integers(RATE // 3, RATE)) / RATE
    tone = np.sin(2 * np.pi * PITCHES[answer] * random.uniform(0.85, 1.15) * times) * random.uniform(0.2, 0.8)
    (path := stem.with_suffix(".wav")).write_bytes(encode_wav(tone + random.normal(0, 0.01, len(times)), RATE))
    return path, answer


def _write_video(stem: Path, random: np.random.Generator) -> tuple[Path, str]:
    answer = str(random.choice(list(FADES)))
    levels = np.linspace(random.uniform(20, 70), random.uniform(180, 230), 8)[:: FADES[answer]]
    frames = levels[:, None, None, None] + random.normal(0, 8, (1, 64, 64, 3))
    write_video(path := stem.with_suffix(".mp4"), frames.clip(0, 255).astype(np.uint8), fps=4)
    return path, answer


def write_dataset(path: Path, rows_per_kind: int, seed: int) -> None:
    """A JSONL file, with its media in a folder beside it."""
    random, folder = np.random.default_rng(seed), path.with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)
    writers = {"image": _write_image, "audio": _write_audio, "video": _write_video}
    with path.open("w") as file:
        for number in range(rows_per_kind):
            for kind, write in writers.items():
                media, answer = write(folder / str(number), random)
                messages = [
                    {"role": "user", "content": f"<{kind}>{QUESTIONS[kind]}"},
                    {"role": "assistant", "content": answer},
                ]
                print(json.dumps({"messages": messages, f"{kind}s": [f"{folder.name}/{media.name}"]}), file=file)
