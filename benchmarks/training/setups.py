"""The set-ups that race. Each takes the same rows in the same optimizer steps, and returns every step's loss.

Ours goes through Trainer and plans its packs on the clock. The rivals get a bare loop, our media decoders and the
finished plan, all of which is in their favour.
"""

import functools
import json
import tempfile
from pathlib import Path

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

import omniweave as ow


class TooSlow(Exception):
    pass


def omniweave(model, processor, job, on_step):
    class Report(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            if "loss" in logs:
                on_step(logs["loss"])

    with tempfile.TemporaryDirectory() as folder:
        cache = job.epochs > 1 and Path(folder, "features")
        packing = ow.PackingCallback(processor, job.max_length, tower_cache=cache)
        args = TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            num_train_epochs=job.epochs,
            learning_rate=job.learning_rate,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            save_strategy="no",
            logging_steps=1,
            disable_tqdm=True,
            use_cpu=job.device == "cpu",
            bf16=job.device == "cuda",
            dataloader_pin_memory=job.device == "cuda",
            dataloader_num_workers=job.workers,
            dataloader_persistent_workers=job.workers > 0 and job.epochs > 1,
        )
        packs = packing.pack(ow.load_conversations(job.data))
        trainer = Trainer(model, args, packing.collate, packs, callbacks=[packing, Report()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        trainer.accelerator.free_memory()


def _encode(processor, rows, batches):
    (batch,) = batches
    return processor.encode([rows[index] for index in batch], add_generation_prompt=False, padding_side="right").data


def _as_one_row(model, inputs):
    """Stock packing, in its one correct form: restarting positions, no mask and no cache."""
    real = inputs.pop("attention_mask").bool()
    positions = (real.cumsum(1) - 1)[None]
    if hasattr(model, "thinker"):
        grids = inputs.get("image_grid_thw"), inputs.get("video_grid_thw")
        frames = inputs["feature_attention_mask"].sum(1).cpu() if "feature_attention_mask" in inputs else None
        on_host = [None if each is None else each.cpu() for each in (inputs["input_ids"], *grids, real.long())]
        rotary, _ = model.thinker.get_rope_index(*on_host, True, frames, inputs.get("video_second_per_grid"))
        positions = torch.cat([positions, rotary.to(real.device)])
    flat = {key: inputs[key][real][None] for key in ("input_ids", "labels")}
    return inputs | flat | {"position_ids": positions[:, real][:, None].squeeze(0)}


def _stock_loss(model, inputs, labelled):
    if hasattr(model, "thinker"):
        return model.thinker(**inputs, use_audio_in_video=True, use_cache=False, num_items_in_batch=labelled).loss
    labels = F.pad(inputs.pop("labels")[:, 1:], (0, 1), value=-100)
    logits = model(**inputs, use_cache=False).logits.float()
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / labelled


def _batches(style, rows, lengths, loners):
    if style != "padded":
        return [rows] if style == "packed" else [[row] for row in rows]
    # Sorted by length, and cut where the padding would pass a quarter.
    batches = []
    for row in sorted(set(rows) - loners, key=lambda row: -lengths[row]):
        if not batches or lengths[row] < 0.75 * lengths[batches[-1][0]]:
            batches.append([])
        batches[-1].append(row)
    return batches + [[row] for row in rows if row in loners]


def _loners(model, rows):
    """Stock Nemotron Omni fails on a video beside other pictures, and a clip's last token depends on its padding."""
    if model.config.model_type != "nemotron_h_omni":
        return set()
    kinds = [{part["type"] for part in row["messages"][0]["content"]} for row in rows]
    return {number for number, own in enumerate(kinds) if own & {"audio", "video"}}


def _stock(style, model, processor, job, on_step):
    rows = [json.loads(line) for line in Path(job.data).read_text().splitlines()]
    steps = [
        (_batches(style, step, job.lengths, _loners(model, rows)), sum(job.labels[row] for row in step))
        for step in job.steps
    ] * job.epochs
    collate = functools.partial(_encode, processor, rows)
    options = {"collate_fn": collate, "num_workers": job.workers, "pin_memory": job.device == "cuda"}
    loader = iter(DataLoader([batch for batches, _ in steps for batch in batches], **options))
    trainable = [each for each in model.train().parameters() if each.requires_grad]
    if model.config.model_type == "nemotron_h_omni":
        model.audio_tower.eval()  # or its BatchNorm drifts and its layers drop out
    optimizer = torch.optim.AdamW(trainable, job.learning_rate, weight_decay=0, fused=True)
    for batches, labelled in steps:
        total = 0
        for _ in batches:
            inputs = {key: each.to(job.device, non_blocking=True) for key, each in next(loader).items()}
            with torch.autocast("cuda", torch.bfloat16, enabled=job.device == "cuda"):
                loss = _stock_loss(model, _as_one_row(model, inputs) if style == "packed" else inputs, labelled)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        on_step(total.item())


SETUPS = {"omniweave": omniweave} | {
    style: functools.partial(_stock, style) for style in ("padded", "single", "packed")
}
