"""`omniweave check-codec`."""

import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch

from omniweave.modeling.qwen3_omni.speech.stages import Code2Wav
from omniweave.processing.media import encode_wav
from omniweave.processing.qwen3_omni.codec import SAMPLING_RATE, SpeechCodes
from omniweave.processing.qwen3_omni.codec_check import LEAST_LIKENESS, LEAST_MARGIN, check_codec


def run(options: Namespace) -> None:
    code2wav = Code2Wav.from_pretrained(options.model, dtype=torch.float32)

    def decode(codes: np.ndarray) -> np.ndarray:
        return code2wav([torch.from_numpy(codes)])[0].numpy()

    result = check_codec(str(Path(options.audio).absolute()), SpeechCodes(options.speech_encoder), decode)
    if options.output_dir:
        Path(options.output_dir).mkdir(parents=True, exist_ok=True)
        for name, sound in {"decoded": result.decoded, "control": result.control}.items():
            Path(options.output_dir, f"{name}.wav").write_bytes(encode_wav(sound, SAMPLING_RATE))
    print(f"Likeness to the clip: {result.likeness:.2f} decoded, {result.control_likeness:.2f} with shuffled codes.")
    if not result.matches:
        needs = f"a likeness of {LEAST_LIKENESS}, and {LEAST_MARGIN} more than the control"
        sys.exit(f"This code2wav does not decode this encoder's codes: a match has {needs}.")
    print("This code2wav decodes this encoder's codes.")
