"""Small checkpoints and media for the tests. Weights are large enough for a wrong position or a leak to show."""

import json
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from PIL import Image

import omniweave as ow
from benchmarks.standins import nemotron_processor
from omniweave.demo.data import RATE, write_video
from omniweave.demo.model import small_config, small_processor, train_tokenizer
from omniweave.processing.media import encode_wav

SHARED = Path(__file__).resolve().parents[2] / "shared"
MODELS = ("qwen3_omni", "kanana_v", "nemotron_omni")
NEMOTRON_PUBLISHED = "published/Nemotron-3-Nano-Omni-30B-A3B-Reasoning"
CORPUS = sorted(topics.values())[:12]
KANANA_TEMPLATE = r"""
{{- bos_token ~ 'A person talks with a careful assistant, who answers in few words.' }}
{%- for turn in messages %}
    {{- '\n' ~ {'user': 'Human: ', 'assistant': 'AI: ', 'system': ''}[turn.role] }}
    {%- for part in ([{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content) %}
        {{- part.text if part.type == 'text' else '<image>' }}
    {%- endfor %}
    {{- eos_token if turn.role == 'assistant' }}
{%- endfor %}
{{- '\nAI: ' if add_generation_prompt }}"""

# The published format, less tool definitions and the thinking switches in the text.
NEMOTRON_TEMPLATE = r"""
{%- set last = namespace(question=-1) %}
{%- for turn in messages %}{% if turn.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{{- '<|im_start|>system\n<|im_end|>\n' if messages[0].role != 'system' }}
{%- for turn in messages %}
    {{- '<|im_start|>' ~ turn.role ~ '\n' }}
    {%- if turn.role == 'assistant' %}
        {%- set is_kept = turn.reasoning_content and loop.index0 > last.question %}
        {{- '<think>\n' ~ turn.reasoning_content ~ '\n</think>' if is_kept else '<think></think>' }}
        {{- '\n' if turn.reasoning_content }}
    {%- endif %}
    {%- if turn.content is string %}
        {{- turn.content }}
    {%- else %}
        {%- set images = turn.content | selectattr('type', '==', 'image') | list %}
        {%- for _ in images %}
            {{- ('<image %d>' % loop.index if images[1:]) ~ '<image>' ~ ('\n' if loop.last else ' ') }}
        {%- endfor %}
        {%- for kind, tag in [('video', '<video>'), ('audio', '<so_embedding>')] %}
            {{- (tag ~ '\n') * turn.content | selectattr('type', '==', kind) | list | length }}
        {%- endfor %}
        {{- (turn.content | selectattr('type', '==', 'text') | map(attribute='text') | join).lstrip('\n') }}
    {%- endif %}
    {%- for call in turn.tool_calls %}
        {{- '\n<tool_call>\n<function=' ~ call.name ~ '>\n' }}
        {%- for key, value in call.arguments.items() %}
            {{- '<parameter=' ~ key ~ '>\n' ~ value ~ '\n</parameter>\n' }}
        {%- endfor %}
        {{- '</function>\n</tool_call>' ~ ('\n' if loop.last) }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>' ~ ('\n' if enable_thinking | default(true) else '</think>') }}
{%- endif %}"""


@torch.no_grad()
def randomise(model):
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if "layer_scale" in name:
            continue  # ones in the published model
        if weight.ndim == 1:
            weight.add_(torch.randn_like(weight), alpha=0.05)
        elif "embed_tokens" in name or "embedding" in name:
            weight.normal_()
        else:
            weight.normal_(std=(weight.shape[-1] if ".experts." in name else weight[0].numel()) ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var", "e_score_correction_bias")):
            buffer.add_(torch.rand_like(buffer), alpha=0.1)
    return model


def _decoder(width, **more):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    return {"hidden_size": width, "num_hidden_layers": 1, "intermediate_size": 24, **heads, **more}


def qwen3_omni(**sizes):
    processor = small_processor(CORPUS, video_min_tokens=4, video_max_tokens=8)
    text = {"hidden_size": 48, "num_hidden_layers": 3, "num_experts": 12, "num_experts_per_tok": 3}
    text |= {"moe_intermediate_size": 40, "router_aux_loss_coef": 0.5}
    config = small_config(processor.tokenizer, **{"text": text, "vision": {"deepstack_visual_indexes": [0, 1]}} | sizes)
    experts = {"num_experts": 4, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    talker = {
        "thinker_hidden_size": config.get_text_config().hidden_size,
        "accept_hidden_layer": 1,
        "spatial_merge_size": 2,
        "num_code_groups": 2,
        "text_config": _decoder(16, shared_expert_intermediate_size=8, **experts),
        "code_predictor_config": _decoder(16, num_code_groups=2),
    }
    code2wav = _decoder(16, decoder_dim=32, num_quantizers=2)
    settings = config.to_dict() | {"enable_audio_output": True, "talker_config": talker, "code2wav_config": code2wav}
    return ow.AutoOmniModel.from_config(type(config)(**settings)), processor


def kanana_v(**sizes):
    specials = ["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>", "<|reserved|>"]
    names = dict(zip(("bos_token", "pad_token", "eos_token"), specials, strict=False))
    tokenizer = train_tokenizer(CORPUS, specials, 512, **names)
    images = ow.KananaVImageProcessor(min_pixels=3136, max_pixels=15680)
    text = {"hidden_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    text |= {"head_dim": 16, "intermediate_size": 56, "vocab_size": 512}
    text |= {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in names}
    projector = {"encoder_hidden_size": 32, "hidden_size": 16, "output_hidden_size": 40, "pos_emb_size": 36}
    config = ow.KananaVConfig(
        text_config=text | sizes.get("text", {}),
        vision_config={"depth": 2, "embed_dim": 32, "hidden_size": 32, "num_heads": 2} | sizes.get("vision", {}),
        projector_config=projector | sizes.get("projector", {}),
    )
    return ow.AutoOmniModel.from_config(config), ow.KananaVProcessor(images, tokenizer, KANANA_TEMPLATE)


def nemotron_omni(**sizes):
    limits = {"image_patches": (16, 64), "video_patches": 16, "mel_bins": 16}
    processor = nemotron_processor(CORPUS, 512, NEMOTRON_TEMPLATE, **limits, video_fps=1.2)
    tokenizer = processor.tokenizer
    text = {"hidden_size": 40, "hybrid_override_pattern": "M*EM", "vocab_size": len(tokenizer)}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 56}
    text |= {"mamba_num_heads": 4, "mamba_head_dim": 12, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 32}
    text |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "routed_scaling_factor": 2.5}
    text |= {"moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 72}
    text |= {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    vision = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_img_size": 96}
    vision |= {"video_temporal_patch_size": 2} | sizes.get("vision", {})
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 28}
    audio |= {"num_mel_bins": processor.audio_mel_bins, "subsampling_conv_channels": 4, "convolution_bias": False}
    config = ow.NemotronOmniConfig(
        text_config=text | sizes.get("text", {}),
        vision_config=vision,
        audio_config=audio | {"projection_hidden_size": 20, "projection_bias": False} | sizes.get("audio", {}),
        vision_hidden_size=vision["hidden_size"],
        projector_hidden_size=sizes.get("projector", 44),
        image_token_id=processor.image_token_id,
        audio_token_id=processor.audio_token_id,
    )
    return ow.AutoOmniModel.from_config(config), processor


def write_checkpoint(name, folder, **sizes):
    model, processor = globals()[name](**sizes)
    randomise(model).processor = processor
    model.save_pretrained(folder)
    return str(folder)


def write_media(folder):
    random = np.random.default_rng(0)
    for name, size in {"wide.png": (70, 130), "tall.jpg": (150, 60), "small.png": (40, 40)}.items():
        Image.fromarray(random.integers(0, 255, (*size, 3), np.uint8)).save(folder / name)
    for name, seconds in {"short.wav": 0.37, "shorter.wav": 0.2, "long.wav": 2.63, "longer.wav": 9.1}.items():
        (folder / name).write_bytes(encode_wav(random.normal(0, 0.1, int(seconds * RATE)), RATE))
    for name, frames, sound in (("silent.mp4", 13, None), ("loud.mp4", 17, random.normal(0, 0.1, 54_000))):
        write_video(folder / name, random.integers(0, 255, (frames, 64, 96, 3), np.uint8), 5, sound)


def chat(*contents, **columns):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[n % 2], "content": each} for n, each in enumerate(contents)], **columns}


def mixed_rows(name, media):
    """Every modality that the model has, alone and together, with a shared prefix and a very short sample."""

    def files(*names):
        return [str(media / each) for each in names]

    rows = [
        chat("What is a list?", "A mutable sequence.", "And a tuple?", "An immutable one."),
        chat("<image>What is this?", "Noise.", images=files("wide.png")),
        chat("<image>Is it red?", "In places, it is red.", images=files("wide.png")),
        chat(
            "Compare <image> with <image>.",
            "Alike.",
            "<image>",
            "Smaller.",
            images=files("tall.jpg", "wide.png", "small.png"),
        ),
        chat("", ""),
    ]
    if name == "kanana_v":
        return [*rows, chat("<image>Describe it.", "A tall strip of noise.", images=files("tall.jpg"))]
    own_sound = {"type": "video", "video": files("loud.mp4")[0], "use_audio_in_video": True}
    return [
        *rows,
        chat("<audio>Listen.", "A click.", "<audio>", "A hiss.", audios=files("short.wav", "longer.wav")),
        chat("<video>What moves?", "All of it.", videos=files("silent.mp4")),
        chat([own_sound, {"type": "text", "text": "What is said?"}], "Nothing."),
        chat(
            "<image><video><audio>And <audio>?",
            "Everything at once.",
            images=files("small.png"),
            videos=files("silent.mp4"),
            audios=files("long.wav", "shorter.wav"),
        ),
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def as_published_nemotron(tensors):
    """The published files hold constants of the preprocessing, and none of the tensors that transformers adds."""
    kept = {name: each for name, each in tensors.items() if not name.endswith(("lambda1", "summary_idxs"))}
    return kept | {
        "vision_model.radio_model.input_conditioner.norm_mean": torch.rand(3, 1, 1),
        "sound_encoder.encoder.feature_extractor.featurizer.window": torch.rand(400),
    }
