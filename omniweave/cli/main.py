"""Parse a command and run it. Nothing heavy is imported until the arguments are known to be sound."""

import argparse
import functools
import gc
import importlib
import sys
from collections.abc import Sequence
from typing import Any

from omniweave import __version__
from omniweave.errors import OmniweaveError, SetupError

MEDIA_OPTIONS = {
    "video_fps": (float, "frames sampled per second (2)"),
    "video_max_frames": (int, "most frames of a video (768 for Qwen3-Omni, 128 for Nemotron Omni)"),
    "video_min_frames": (int, "Qwen3-Omni: fewest frames of a video (4)"),
    "video_min_tokens": (int, "Qwen3-Omni: fewest tokens per pair of frames (128)"),
    "video_max_tokens": (int, "Qwen3-Omni: most tokens per pair of frames (768)"),
    "video_num_frames": (int, "Nemotron Omni: sample this many frames, in place of a rate"),
    "video_temporal_patch_size": (int, "Nemotron Omni: frames that are embedded together (the checkpoint's)"),
    "audio_max_seconds": (float, "Nemotron Omni: cut longer clips (none is cut)"),
    "audio_mel_bins": (int, "Nemotron Omni: mel bins, which must be the sound encoder's"),
}

TUNABLE = ("thinker", "talker", "both")


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "yes", "no", "1", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower() in ("true", "yes", "1")


def _tagged(kind: str, path: str) -> tuple[str, str]:
    return kind, path


def _switch(parser: Any, name: str, help: str, default: bool | None = False) -> None:
    """On when bare, and also takes true or false, as TrainingArguments' flags do."""
    parser.add_argument(name, nargs="?", const=True, default=default, type=_boolean, metavar="BOOL", help=help)


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a Hub id or a folder")
    media = parser.add_argument_group("media, overriding the processor's saved settings")
    media.add_argument("--image_max_tokens", type=int, help="most tokens of an image")
    for name, (kind, help) in MEDIA_OPTIONS.items():
        media.add_argument(f"--{name}", type=kind, help=help)


def _add_data_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", nargs="+", help="JSON, JSONL, Parquet or tar files, globs, or folders of shards")
    parser.add_argument("--split", default="train", help="of a folder that Energon has prepared (%(default)s)")
    _switch(parser, "--allow_urls", "fetch media that rows give by URL")
    parser.add_argument("--max_length", type=int, default=8192, help="tokens in a pack (%(default)s)")
    parser.add_argument("--cp_size", type=int, default=1, help="ranks that split each pack (%(default)s)")
    _switch(parser, "--skip_bad_rows", "go on without rows that are too long or cannot be read")


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser("omniweave", description="Fine-tune and run omni-modal models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, help: str, **kwargs: Any) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=help, description=help, allow_abbrev=False, **kwargs)

    demo = command("demo", "Tune a small model on generated images, audio and video, offline.")
    demo.add_argument("--output_dir", help="keep the data and models here, rather than in a temporary folder")

    epilog = "Every flag of transformers' TrainingArguments is taken too, such as --learning_rate."
    train = command("train", "Fine-tune a model on packed batches.", epilog=epilog)
    train.add_argument("--config", help="a YAML file of any of these flags; may also be given first, without --config")
    _add_model_options(train)
    _add_data_options(train)
    train.add_argument("--output_dir", help="for checkpoints and the final model or adapter")
    train.add_argument("--eval_data", nargs="+", help="held-out files for the evaluation loss")
    train.add_argument("--eval_split", default="val", help="the split of --eval_data (%(default)s)")
    _switch(train, "--streaming", "pack --data on the fly, without indexing it; needs --max_steps")
    train.add_argument("--lora_rank", type=int, default=16, help="0 tunes the weights themselves (%(default)s)")
    train.add_argument("--lora_alpha", type=float, help="twice the rank unless given")
    _switch(train, "--lora_experts", "adapt experts or MLPs as well as attention (true)", True)
    _switch(train, "--train_towers", "tune the media towers and projectors too")
    _switch(train, "--train_projectors", "tune the projectors whole")
    _switch(train, "--output_router_logits", "add the router's balance loss", None)
    train.add_argument("--dtype", choices=["float32", "bfloat16"], help="bfloat16 for LoRA on a GPU, otherwise float32")
    train.add_argument("--fsdp_size", type=int, default=1, help="ranks that shard the weights")
    train.add_argument("--ep_size", type=int, default=1, help="of those, ranks that divide the experts")
    _switch(train, "--tower_cache", "keep frozen towers' features on disk (on for more than one epoch)", None)
    train.add_argument("--tower_cache_dir", help="under HF_HOME unless given")
    train.add_argument("--tower_cache_gb", type=float, default=50, help="its size limit (%(default)s)")
    train.add_argument("--resume_from_checkpoint", nargs="?", const=True, help="a folder; alone, the last checkpoint")
    _switch(train, "--overwrite_output_dir", "replace an earlier run in output_dir")
    speech = train.add_argument_group("speech, on assistant turns")
    speech.add_argument("--tune", choices=TUNABLE, help="both if the data has speech, and otherwise the thinker")
    speech.add_argument("--speech_weight", type=float, help="of its loss beside the text's (1)")
    speech.add_argument("--speech_encoder", help="a Mimi checkpoint that turns clips into codes (kyutai/mimi)")
    speech.add_argument("--new_voice", nargs="+", metavar="NAME", help="voices to add to the model")
    speech.add_argument("--voice_like", metavar="NAME", help="the voice that new ones start from (ethan)")
    speech.add_argument("--speaker", help="of speech that names none: the first new voice, or else ethan")

    generate = command("generate", "Stream a reply.")
    _add_model_options(generate)
    generate.add_argument("--prompt", help="the user's message")
    generate.add_argument("--system", help="a system message")
    generate.add_argument("--adapter", help="a PEFT adapter for the model")
    for kind in ("image", "audio", "video"):
        generate.add_argument(
            f"--{kind}", dest="media", action="append", default=[], type=functools.partial(_tagged, kind),
            metavar="FILE", help=f"{kind} to put before the prompt; may be repeated",
        )  # fmt: skip
    _switch(generate, "--use_audio_in_video", "listen to the videos' own soundtracks", None)
    generate.add_argument("--max_new_tokens", type=int, default=512, help="(%(default)s)")
    generate.add_argument("--temperature", type=float, default=0, help="0 is greedy (%(default)s)")
    generate.add_argument("--seed", type=int, default=0, help="for sampling (%(default)s)")
    generate.add_argument("--speak", metavar="OUT.wav", help="also write the reply as speech")
    generate.add_argument("--speaker", help="the voice to speak in (ethan)")

    check = command("check-codec", "Check that a model's code2wav decodes what the speech encoder makes of a clip.")
    check.add_argument("--model", required=True, help="a Hub id or a folder; only code2wav is loaded")
    check.add_argument("--audio", required=True, metavar="FILE", help="a few seconds of clear speech")
    check.add_argument("--speech_encoder", help="a Mimi checkpoint (kyutai/mimi)")
    check.add_argument("--output_dir", help="keep the decoded clip and the control here, to listen to")

    convert = command("convert", "Convert a model or an adapter between Hugging Face, Megatron and vLLM layouts.")
    convert.add_argument("source", help="a folder or a Hub id; its layout is recognised")
    convert.add_argument("destination", help="the folder to make")
    convert.add_argument("--to", required=True, choices=["hf", "vllm", "megatron"], help="the layout to write")
    convert.add_argument("--base", help="a checkpoint for the config, processor and parts that the source lacks")
    convert.add_argument("--merge", action="store_true", help="add an adapter to its base model's weights")
    convert.add_argument("--tp_size", type=int, help="write vLLM's sharded_state files for this many ranks")
    convert.add_argument("--lora_alpha", type=float, help="of a Megatron adapter, if its run_config.yaml has none")
    convert.add_argument("--overwrite", action="store_true", help="replace a checkpoint at the destination")

    inspect = command("inspect", "Show lengths, packing and bad rows, without loading weights.")
    _add_model_options(inspect)
    _add_data_options(inspect)
    inspect.add_argument("--show", type=int, metavar="ROW", help="the row to print with its labels, counted from 1")
    inspect.add_argument("--plot", metavar="FILE", help="save a histogram of lengths as a picture")
    _switch(inspect, "--json", "print only JSON")
    return parser, commands.choices


_REQUIRED = {"train": ("model", "data", "output_dir"), "generate": ("model", "prompt"), "inspect": ("model", "data")}


def _read_yaml(path: str) -> dict[str, Any]:
    import yaml

    try:
        with open(path, "rb") as file:
            settings = yaml.safe_load(file)
    except yaml.YAMLError as error:
        raise SetupError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(settings, dict):
        raise SetupError(f"{path} must hold `flag: value` lines")
    return settings


def _parse(arguments: list[str]) -> argparse.Namespace:
    if arguments[:1] == ["train"] and arguments[1:2] and not arguments[1].startswith("-"):
        arguments.insert(1, "--config")
    parser, commands = _parsers()
    options, rest = parser.parse_known_args(arguments)
    if options.command == "train":
        settings = _read_yaml(options.config) if options.config else {}
        commands["train"].set_defaults(**{key: settings.pop(key) for key in vars(options) if key in settings})
        options = parser.parse_known_args(arguments)[0]
        options.trainer_flags, options.trainer_settings = rest, settings
    elif rest:
        commands[options.command].error(f"unrecognized arguments: {' '.join(rest)}")
    if missing := [f"--{name}" for name in _REQUIRED.get(options.command, ()) if getattr(options, name) is None]:
        commands[options.command].error(f"the following arguments are required: {', '.join(missing)}")
    return options


def _import_command(name: str) -> Any:
    """Collecting garbage among the libraries' objects, as they load and at exit, is a quarter of a short command."""
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        options = _parse(list(sys.argv[1:] if arguments is None else arguments))
        owns_process = arguments is None
        load = _import_command if owns_process else importlib.import_module
        load(f"omniweave.cli.{options.command.replace('-', '_')}").run(options)
    except (OmniweaveError, OSError) as error:
        # A loader worker's error arrives wrapped in that worker's traceback.
        sys.exit(f"omniweave: {str(error).rpartition(f'{type(error).__name__}: ')[2].strip()}")
