"""`omniweave demo`: `omniweave train` on a small model and data that it makes itself."""

import contextlib
import json
import tempfile
from argparse import Namespace
from pathlib import Path

import datasets
from transformers import set_seed

from omniweave.auto import AutoOmniModel, AutoOmniProcessor
from omniweave.cli.main import main
from omniweave.demo import data
from omniweave.demo.model import small_config, small_processor
from omniweave.errors import SetupError


def run(options: Namespace) -> None:
    with contextlib.nullcontext(options.output_dir) if options.output_dir else tempfile.TemporaryDirectory() as name:
        folder = Path(name).absolute()
        if folder.is_dir() and any(folder.iterdir()):
            raise SetupError(f"{folder} is not empty: choose another --output_dir")
        datasets.disable_progress_bars()
        print("Making images, tones and clips, and a small Qwen3-Omni with random weights")
        data.write_dataset(folder / "train.jsonl", 120, seed=0)
        data.write_dataset(folder / "test.jsonl", 30, seed=1)
        set_seed(0)
        texts = [*data.QUESTIONS.values(), *data.COLOURS, *data.PITCHES, *data.FADES]
        processor = small_processor(texts, video_min_tokens=4)
        model = AutoOmniModel.from_config(small_config(processor.tokenizer))
        model.processor = processor
        model.save_pretrained(folder / "base")

        before = _accuracy(folder / "base", folder / "test.jsonl")
        print(f"Held-out accuracy before: {before}")
        flags = "--lora_rank 0 --train_towers --max_length 384 --learning_rate 3e-3 --warmup_steps 10"
        flags += " --num_train_epochs 10 --logging_steps 50 --save_strategy no --disable_tqdm true"
        paths = ["--model", folder / "base", "--data", folder / "train.jsonl", "--output_dir", folder / "tuned"]
        main(["train", *map(str, paths), *flags.split()])
        print(f"Held-out accuracy before: {before}")
        print(f"Held-out accuracy after:  {_accuracy(folder / 'tuned', folder / 'test.jsonl')}")


def _accuracy(checkpoint: Path, test: Path) -> str:
    model, processor = AutoOmniModel.from_pretrained(checkpoint), AutoOmniProcessor.from_pretrained(checkpoint)
    rows = [json.loads(line) for line in test.read_text().splitlines()]
    with contextlib.chdir(test.parent):
        inputs = processor.encode([row | {"messages": row["messages"][:1]} for row in rows])
    outputs = model.generate_text(**inputs, max_new_tokens=4)[:, inputs["input_ids"].shape[1] :]
    replies = processor.batch_decode(outputs, skip_special_tokens=True)
    right = [reply == row["messages"][1]["content"] for reply, row in zip(replies, rows, strict=True)]
    by_kind = {
        kind: [each for each, row in zip(right, rows, strict=True) if f"{kind}s" in row] for kind in data.QUESTIONS
    }
    details = ", ".join(f"{kind} {sum(each) / len(each):.0%}" for kind, each in by_kind.items())
    return f"{sum(right) / len(right):.0%} ({details})"
