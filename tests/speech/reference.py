"""The speech loss of one turn at a time, on inputs that stock `generate` itself lays out."""

import contextlib
import inspect
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn import functional as F

from tests.reference import reference_loss
from tests.speech.builders import END


def without_speech(row):
    def text(message):
        is_spoken = message["role"] == "assistant" and not isinstance(message["content"], str)
        return message | {"content": message["content"][0]["text"]} if is_spoken else message

    return row | {"messages": [*map(text, row["messages"])]}


def _talker_inputs(stock, inputs, prompt_length, speaker):
    """What stock would hand to its talker, had its thinker written this reply; with gradients."""
    ids, given = inputs["input_ids"], {}
    read = inputs | {name: inputs[name][:, :-1] for name in ("input_ids", "attention_mask")}
    states = stock.thinker(**read, output_hidden_states=True).hidden_states
    prompt = inputs | {name: inputs[name][:, :prompt_length] for name in ("input_ids", "attention_mask")}

    def stop(**arguments):
        given.update(arguments)
        raise StopIteration

    with (
        mock.patch.object(
            stock.thinker, "generate", lambda **_: SimpleNamespace(sequences=ids, hidden_states=[states])
        ),
        mock.patch.object(stock.talker, "generate", stop),
        contextlib.suppress(StopIteration),
    ):
        inspect.unwrap(type(stock).generate)(stock, **prompt, speaker=speaker, thinker_eos_token_id=None)
    return given


def turn_loss(stock, inputs, prompt_length, speaker, codes):
    given, talker = _talker_inputs(stock, inputs, prompt_length, speaker), stock.talker
    frames, predictor = codes.shape[1], talker.code_predictor
    tables = [talker.get_input_embeddings(), *predictor.get_input_embeddings()]
    sounds = torch.stack([table(group) for table, group in zip(tables, codes, strict=True)], 1)
    text = torch.cat([given["trailing_text_hidden"], given["tts_pad_embed"].expand(1, frames, -1)], 1)[:, :frames]
    rows = torch.cat([given["inputs_embeds"], text + sounds.sum(1)], 1)
    names = "image_grid_thw", "video_grid_thw", "video_second_per_grid", "audio_feature_lengths"
    ids = F.pad(given["talker_input_ids"], (0, frames))
    positions = talker.compute_3d_position_ids(rows, ids, **{name: given.get(name) for name in names})
    hidden = talker.model(inputs_embeds=rows, position_ids=positions, attention_mask=torch.ones_like(ids))[0]
    hidden = hidden[0, -frames - 1 :]
    total = F.cross_entropy(talker.codec_head(hidden), F.pad(codes[0], (0, 1), value=END), reduction="sum")
    for group in range(1, 16):
        logits = predictor(inputs_embeds=torch.cat([hidden[:-1, None], sounds[:, :group]], 1)).logits[:, -1]
        total = total + F.cross_entropy(logits, codes[group], reduction="sum") / 15
    return total


def speech_loss(stock, processor, rows):
    """The mean over frames and ends."""
    total = count = 0
    for row in rows:
        plain = without_speech(row)["messages"]
        for number, message in enumerate(row["messages"]):
            if message == plain[number]:
                continue

            def encode(messages, row=row, **options):
                tags = "".join(str(each["content"]) for each in messages)
                files = {f"{kind}s": row[f"{kind}s"] for kind in ("image", "audio", "video") if f"<{kind}>" in tags}
                return processor.encode([{"system": row.get("system"), "messages": messages, **files}], **options).data

            whole = encode(plain[: number + 1], add_generation_prompt=False)
            del whole["labels"]
            whole |= {name: whole[name][:, :-1] for name in ("input_ids", "attention_mask")}  # the last newline
            part, start = message["content"][1], encode(plain[:number])["input_ids"].shape[1]
            codes = torch.tensor(part["codes"])
            total = total + turn_loss(stock, whole, start, part["speaker"] or "ethan", codes)
            count += codes.shape[1] + 1
    return total / count


def whole_loss(stock, processor, rows, weight=1.0, thinker=True):
    text = reference_loss(stock, processor, [*map(without_speech, rows)]) if thinker else 0
    return text + weight * speech_loss(stock, processor, rows)
