"""The plain reference: one unpadded sample at a time, through stock transformers where it has the model."""

import functools

import torch
import transformers
from torch.nn import functional as F

import omniweave as ow


def _encode_clips_alone(thinker, features, mask, *_, **__):
    """In stock code a clip under a second depends on the other clips, even those of its own sample."""
    encode = type(thinker).get_audio_features
    clips = [encode(thinker, *clip).last_hidden_state for clip in zip(features[:, None], mask[:, None], strict=True)]
    return transformers.modeling_outputs.BaseModelOutput(torch.cat(clips))


def nemotron_embeddings(model, inputs):
    """Stock code takes no image beside a video, and no clip alone in a batch, so it is given one medium at a time."""
    ids, images, videos, clips = inputs["input_ids"], [], [], []
    if "pixel_values" in inputs:
        images = list(model.get_image_features(inputs["pixel_values"], inputs["image_grid_hw"]).pooler_output)
    for number, video in enumerate(inputs.get("pixel_values_videos", [])):
        if "video_grid_thw" in inputs:
            groups, height, width = inputs["video_grid_thw"][number]
            video = video[:groups, :, : 16 * height, : 16 * width]
        videos += model.get_video_features(video[None]).pooler_output
    for mels, mask in zip(inputs.get("input_features", []), inputs.get("input_features_mask", []), strict=True):
        frames = mask.sum() + 1
        clips.append(model.get_audio_features(mels[None, :frames], mask[None, :frames]).pooler_output)
    order = inputs.get("is_video", [bool(videos)] * len(images + videos))
    pictures = [(videos if is_video else images).pop(0) for is_video in order]
    embeddings = model.get_input_embeddings()(ids)
    for token, features in ((model.image_token_id, pictures), (model.audio_token_id, clips)):
        if features:
            embeddings = embeddings.masked_scatter((ids == token)[..., None], torch.cat(features))
    return embeddings


def load_reference(checkpoint, **options):
    model_type = ow.AutoOmniConfig.from_pretrained(checkpoint).model_type
    if model_type == "nemotron_h_omni":
        stock = transformers.NemotronH_Omni_Reasoning_V3
        return stock.from_pretrained(checkpoint, dtype=torch.float32, experts_implementation="eager", **options)
    if model_type == "qwen3_omni_moe":
        stock = transformers.Qwen3OmniMoeForConditionalGeneration
        model = stock.from_pretrained(checkpoint, dtype=torch.float32, experts_implementation="eager", **options)
        model.thinker.model.get_audio_features = functools.partial(_encode_clips_alone, model.thinker.model)
        return model
    return ow.AutoOmniModel.from_pretrained(checkpoint, dtype=torch.float32, **options)


def reference_outputs(model, processor, row, **options):
    inputs = processor.encode([row], add_generation_prompt=False).to(model.device)
    labels = inputs.pop("labels")[0]
    if model.config.model_type == "nemotron_h_omni":
        model.audio_tower.eval()  # in training mode its BatchNorm drifts, and layers drop out
        is_stock = not hasattr(model, "towers")
        inputs = {"inputs_embeds": nemotron_embeddings(model, inputs)} if is_stock else inputs
    if not hasattr(model, "thinker"):
        return model(**inputs), labels
    interleaved = processor.vision_bos_token + processor.audio_bos_token in processor.decode(inputs["input_ids"][0])
    return model.thinker(**inputs, use_audio_in_video=interleaved, **options), labels


def reference_loss(model, processor, rows, balance=False):
    """The mean over labelled tokens, plus the mean over samples of the balance loss."""
    total = count = balances = 0
    for row in rows:
        outputs, labels = reference_outputs(model, processor, row, output_router_logits=balance)
        total = total + F.cross_entropy(outputs.logits[0, :-1].float(), labels[1:], reduction="sum")
        count += int((labels[1:] != -100).sum())
        if balance and hasattr(model, "thinker"):
            balances = balances + model.thinker.router_aux_loss_coef * outputs.aux_loss
    return total / count + balances / len(rows)


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_same_tensors(actual, expected, tolerance=1e-4):
    """Tensor by tensor, relative to its own norm. One that is absent counts as zero."""
    assert expected
    expected = {name: each if each.is_floating_point() else each.double() for name, each in expected.items()}
    largest = max(each.norm() for each in expected.values())
    for name in actual.keys() | expected.keys():
        ours, theirs = actual.get(name), expected.get(name)
        ours = torch.zeros_like(theirs) if ours is None else ours
        theirs = torch.zeros_like(ours) if theirs is None else theirs
        # The floor is for gradients that are zero but for rounding, such as that of a key's bias.
        limit = tolerance * max(theirs.norm(), 1e-4 * largest)
        assert (error := (ours.to(theirs) - theirs).norm()) <= limit, f"{name}: {error} against {theirs.norm()}"


@torch.no_grad()
def wake_adapters(model):
    """LoRA starts with B at zero, which would hide any mistake in A's gradient."""
    generator = torch.Generator().manual_seed(1)
    for name, weight in sorted(model.named_parameters()):
        if "lora_" in name:
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.1)
    return model


def results(function, *inputs):
    """The output and every input's gradient."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    output = function(*inputs)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return dict(enumerate([output.detach(), *torch.autograd.grad(output, inputs, grad)]))


def assert_same_direction(actual, expected):
    """For bfloat16, where rounding changes some of the routers' choices and so whole rows of the gradient."""
    ours, theirs = (torch.cat([each[name].flatten().cpu() for name in expected]) for each in (actual, expected))
    assert torch.cosine_similarity(ours, theirs, dim=0) > 0.98
    assert 0.9 < ours.norm() / theirs.norm() < 1.1
