"""Teach a small model to say the ten digits, and let Whisper judge it: python -m benchmarks.spoken_digits MODEL CLIP...

The clips say zero to nine, in order. A random model's code2wav makes only noise, so Mimi decodes the codes.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import torch
import torchaudio
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import omniweave as ow
from omniweave.cli.main import main as omniweave
from omniweave.processing.conversation import Speech
from omniweave.processing.qwen3_omni.codec import SAMPLING_RATE, MimiEncoder, SpeechCodes

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


class Judge:
    """Chooses among the digits by the probability of the transcript's first token, summed over spellings."""

    def __init__(self, mimi, whisper):
        self.mimi, self.processor = mimi, WhisperProcessor.from_pretrained(whisper)
        self.model, tokenizer = WhisperForConditionalGeneration.from_pretrained(whisper), self.processor.tokenizer
        marks = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
        self.prompt = torch.tensor([tokenizer.convert_tokens_to_ids(marks)])
        self.spellings = [
            sorted({tokenizer.encode(f" {each}", add_special_tokens=False)[0] for each in (word, word.title(), digit)})
            for digit, word in enumerate(WORDS)
        ]

    @torch.no_grad()
    def __call__(self, codes):
        if not codes.shape[1]:
            return None
        sound = torch.cat([torch.zeros(SAMPLING_RATE // 2), self.mimi.decode(codes[None]).audio_values[0, 0]])
        sound = torchaudio.functional.resample(sound, SAMPLING_RATE, 16_000)
        features = self.processor(sound.numpy(), sampling_rate=16_000, return_tensors="pt").input_features
        chances = self.model(features, decoder_input_ids=self.prompt).logits[0, -1].softmax(-1)
        return max(range(10), key=lambda digit: chances[self.spellings[digit]].sum())


def question(digit):
    return {"role": "user", "content": f"Say {digit}."}


def tune(options, clips, folder):
    answers = [{"role": "assistant", "content": f"{word}<audio>"} for word in WORDS]
    rows = [{"messages": [question(digit), answers[digit]], "audios": [clip]} for digit, clip in enumerate(clips)]
    (folder / "digits.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = {"model": options.model, "data": folder / "digits.jsonl", "output_dir": folder / "tuned", "lora_rank": 0}
    flags |= {"new_voice": "reader", "max_steps": options.steps, "learning_rate": 1e-2, "logging_steps": 100}
    flags |= {"save_strategy": "no", "disable_tqdm": True, "speech_encoder": options.mimi}
    omniweave(["train", *(f"--{name}={value}" for name, value in flags.items())])
    return ow.AutoOmniModel.from_pretrained(folder / "tuned"), ow.AutoOmniProcessor.from_pretrained(folder / "tuned")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a small Qwen3-Omni")
    parser.add_argument("clips", nargs=10)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--mimi", default="kyutai/mimi")
    parser.add_argument("--whisper", default="openai/whisper-base")
    options = parser.parse_args()
    clips, encoder = [os.path.abspath(clip) for clip in options.clips], MimiEncoder(options.mimi)
    with tempfile.TemporaryDirectory() as folder:
        model, processor = tune(options, clips, Path(folder))
    judge, scores = Judge(encoder.model, options.whisper), []
    print(
        "| Digit | Text | Frames | Of | All 16 codebooks right | Whisper hears | In the target |\n" + "|---" * 7 + "|"
    )
    for digit, clip in enumerate(clips):
        target = torch.from_numpy(SpeechCodes(encoder)(Speech(clip))).long()
        limits = {"max_new_tokens": 10, "talker_max_new_tokens": 40, "talker_do_sample": False}
        events = list(model.stream(**processor.encode([[question(digit)]]), speaker="reader", **limits))
        ids = torch.cat([event.text_ids for event in events if event.text_ids is not None])
        codes = torch.cat([target[:, :0], *(event.codes.cpu() for event in events if event.codes is not None)], 1)
        exact, heard, possible = torch.equal(codes, target), judge(codes), judge(target)
        cells = digit, processor.decode(ids, skip_special_tokens=True), codes.shape[1], target.shape[1], exact
        print("|", " | ".join(map(str, (*cells, heard, possible))), "|")
        scores.append((exact, heard == digit, possible == digit))
    print(
        "\n{} of 10 exact; Whisper is right for {}, and for {} of the targets.".format(
            *map(sum, zip(*scores, strict=True))
        )
    )


if __name__ == "__main__":
    main()
