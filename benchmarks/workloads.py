"""Data files for the benchmarks. Lengths are realistic at `scale=4`, and a quarter of that at `scale=1`."""

import itertools
import json
import os

import numpy as np
from PIL import Image

import omniweave as ow
from benchmarks.standins import CORPUS
from omniweave.demo.data import RATE, write_video
from omniweave.processing.dialects import parse_conversation
from omniweave.processing.media import encode_wav
from omniweave.processing.sources import SourceResolver

WORKLOADS = {
    "image": "chats of one to three turns about an image",
    "speech": "transcripts of clips",
    "video": "questions about videos with sound",
    "mix": "text, images, speech and video with sound, as far as the model takes them",
    "long": "samples of twice the usual pack's length",
    "epochs": "three epochs of images and videos with short answers",
    "questions": "four short questions about each image, as separate rows",
}
NEEDS = {"speech": "audio", "video": "video"}
_WORDS = CORPUS.split()


class RowMaker:
    def __init__(self, folder, scale, seed, processor):
        self.folder, self.scale, self.modalities = folder, scale, processor.modalities
        self.video_tokens_per_second = 320 if isinstance(processor, ow.NemotronOmniProcessor) else 170
        self.random = np.random.default_rng(seed)
        self.paths = (os.path.join(folder, f"{seed}-{number}") for number in itertools.count())

    def words(self, low, high):
        start = self.random.integers(len(_WORDS) - 5000)
        return " ".join(_WORDS[start : start + self.random.integers(low, high + 1)])

    def picture(self, height, width):
        coarse = Image.fromarray(self.random.integers(0, 255, (height // 12, width // 12, 3), np.uint8))
        return coarse.resize((width, height), Image.Resampling.BICUBIC)

    def image(self):
        height, width = (self.random.uniform(380, 560, 2) * self.scale**0.5).astype(int)
        self.picture(height, width).save(path := next(self.paths) + ".jpg")
        return {"type": "image", "image": path}

    def sound(self, seconds):
        return self.random.normal(0, 0.1, int(seconds * RATE))

    def audio(self, seconds):
        with open(path := next(self.paths) + ".wav", "wb") as file:
            file.write(encode_wav(self.sound(seconds), RATE))
        return {"type": "audio", "audio": path}

    def video(self, seconds):
        frames = int(seconds * 24)
        scene = np.asarray(self.picture(288, 480 + frames))
        pan = np.stack([scene[:, start : start + 480] for start in range(frames)])
        write_video(path := next(self.paths) + ".mp4", pan, 24, self.sound(seconds))
        return {"type": "video", "video": path, "use_audio_in_video": True}

    def exchange(self, media, longest_answer):
        question = [*media, {"type": "text", "text": self.words(5, 12)}]
        answer = self.words(max(1, longest_answer // 4), longest_answer)
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    def chat(self, media):
        turns = [media] + [[]] * self.random.integers(3)
        return [message for each in turns for message in self.exchange(each, 40 * self.scale)]

    def rows(self, workload, length):
        """Some rows that belong together."""
        random, hears = self.random, "audio" in self.modalities
        if workload == "mix":
            kinds = ["text", "image", "image"] + ["speech", "speech", "video"] * hears
            workload = random.choice(kinds)
        if workload in ("text", "image"):
            return [self.chat([self.image()] if workload == "image" else [])]
        if workload == "speech":
            seconds = random.uniform(2, 8) * self.scale
            return [self.exchange([self.audio(seconds)], int(4 * seconds))]
        if workload == "video":
            return [self.exchange([self.video(random.uniform(2, 5) * self.scale)], 40 * self.scale)]
        if workload == "epochs":
            is_video = hears and random.random() < 0.25
            return [self.exchange([self.video(random.uniform(2, 4) * self.scale) if is_video else self.image()], 16)]
        if workload == "questions":
            image = self.image()
            return [self.exchange([image], 6) for _ in range(4)]
        if hears:
            return [self.exchange([self.video(length / self.video_tokens_per_second)], 60 * self.scale)]
        count = length // (400 * self.scale)
        return [[message for _ in range(count) for message in self.exchange([self.image()], 30 * self.scale)]]


def write_workload(folder, workload, processor, max_length, packs, scale, seed):
    """A JSONL file that nearly fills `packs` packs, its rows in random order."""
    maker = RowMaker(str(folder), scale, seed, processor)
    rows, room = [], 0.97 * packs * max_length
    while True:
        more = maker.rows(workload, max_length)
        room -= sum(len(processor.render(parse_conversation(row, SourceResolver("/")))) for row in more)
        if room < 0 and rows:
            break
        rows += more
    path = folder / f"{seed}.jsonl"
    path.write_text(
        "".join(json.dumps({"messages": rows[index]}) + "\n" for index in maker.random.permutation(len(rows)))
    )
    return str(path)
