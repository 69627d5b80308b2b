"""Codes to sound in chunks that add up to one whole decode, each at a cost that does not depend on those before."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as upstream

from omniweave.errors import DataError
from omniweave.modeling.kernels import is_bare, times
from omniweave.modeling.qwen3_omni.speech.devices import working_device


def samples_of(config: Any, frames: int) -> int:
    """Each transposed convolution of the decoder holds back one input, so the last 555 samples never come."""
    for ratio in config.upsampling_ratios:
        frames *= ratio
    for rate in config.upsample_rates:
        frames = max(0, frames - 1) * rate
    return frames


class WaveformState:
    """Carries attention's window and each convolution's last inputs from one chunk of a batch to the next."""

    def __init__(self, code2wav: Any) -> None:
        self.model, self.config, self.device = code2wav, code2wav.config, working_device(code2wav)
        self.cache = DynamicCache(config=self.config)
        self.tails: dict[nn.Module, Tensor] = {}
        self.frames: list[int] = []

    @torch.no_grad()
    def decode(self, codes: Sequence[Tensor]) -> list[Tensor]:
        """The new float32 samples for each row's next (groups, frames) codes. A row shorter than others has ended."""
        codes = [self._checked(each) for each in codes]
        before = self.frames or [0] * len(codes)
        if len(codes) != len(before):
            raise DataError(f"this state is for {len(before)} row(s), not {len(codes)}")
        done = max(before, default=0)
        if any(each.shape[1] and frames < done for each, frames in zip(codes, before, strict=True)):
            raise DataError("a row cannot go on after a chunk that was shorter than the others: give it its own state")
        self.frames = [frames + each.shape[1] for each, frames in zip(codes, before, strict=True)]
        if self.frames == before:
            return [torch.zeros(0, device=self.device) for _ in codes]
        sound = self._sound(pad_sequence([each.T for each in codes], batch_first=True).mT)
        first = samples_of(self.config, done)
        ends = [max(0, samples_of(self.config, frames) - first) for frames in self.frames]
        return [row[:end].to(torch.float32, copy=True) for row, end in zip(sound, ends, strict=True)]

    def _checked(self, codes: Any) -> Tensor:
        codes, groups, size = torch.as_tensor(codes), self.config.num_quantizers, self.config.codebook_size
        if codes.ndim != 2 or len(codes) != groups or codes.is_floating_point():
            raise DataError(
                f"each row's codes must be ({groups}, frames) integers, not {codes.dtype} {tuple(codes.shape)}"
            )
        if ((codes < 0) | (codes >= size)).any():
            raise DataError(f"codes must be from 0 to {size - 1}")
        return codes.to(self.device, torch.long)

    @torch.inference_mode()
    def _sound(self, codes: Tensor) -> Tensor:
        model = self.model
        hidden = model.code_embedding(codes + model.code_offset.to(codes.device)).mean(1)
        hidden = model.pre_transformer(inputs_embeds=hidden, cache=self.cache, use_cache=True).last_hidden_state
        return self._run(model.decoder, self._run(model.upsample, hidden))[..., 0].clamp(-1, 1)

    def _run(self, module: Any, signal: Tensor) -> Tensor:
        """Upstream's `module`, going on from the last chunk. Channels come last, which convolves faster."""
        match module:
            case nn.ModuleList():
                for each in module:
                    signal = self._run(each, signal)
                return signal
            case upstream.Qwen3OmniMoeCode2WavDecoderBlock():
                return self._run(module.block, signal)
            case upstream.Qwen3OmniMoeCode2WavDecoderResidualUnit():
                inner = signal
                for each in (module.act1, module.conv1, module.act2, module.conv2):
                    inner = self._run(each, inner)
                return inner.add_(signal.to(inner.device))
            case upstream.Qwen3OmniMoeConvNeXtBlock():
                return module(self._after_tail(module, signal, module.dwconv.padding, 0).mT).mT[:, -signal.shape[1] :]
            case upstream.Qwen3OmniMoeCausalConvNet():
                return _convolve(module.conv, self._after_tail(module, signal, module.padding, module.padding))
            case upstream.Qwen3OmniMoeCausalTransConvNet():
                return _widen(module, self._after_tail(module, signal, module.left_pad // module.conv.stride[0], 0))
            case upstream.Qwen3OmniMoeSnakeBeta() if is_bare(module):
                waves = (signal * module.alpha.exp()).sin_()
                return torch.addcmul(
                    signal, waves.mul_(waves), 1 / (module.beta.exp() + module.no_div_by_zero), out=waves
                )
        return module(signal.mT).mT

    def _after_tail(self, module: nn.Module, signal: Tensor, keep: int, zeros: int) -> Tensor:
        """The signal behind the last `keep` inputs of this module, or at the start behind `zeros` zeros."""
        if not keep:
            return signal
        tail = self.tails[module] if module in self.tails else signal.new_zeros(len(signal), zeros, signal.shape[2])
        signal = torch.cat([tail, signal], 1)
        self.tails[module] = signal[:, -keep:].clone()
        return signal


def _convolve(conv: Any, signal: Tensor) -> Tensor:
    if type(conv) is not nn.Conv1d or not is_bare(conv):
        return conv(signal.mT).mT
    # Only the two-dimensional operator takes channels last as they lie.
    picture = signal[:, None].permute(0, 3, 1, 2)
    return F.conv2d(picture, conv.weight[:, :, None], conv.bias, 1, 0, (1, *conv.dilation), conv.groups)[:, :, 0].mT


def _widen(module: Any, signal: Tensor) -> Tensor:
    """A transposed convolution: one product gives what each input adds to the samples, and neighbours overlap."""
    conv, (stride,) = module.conv, module.conv.stride
    if type(conv) is not nn.ConvTranspose1d or conv.bias is None or not is_bare(conv):
        return module(signal.mT).mT
    spread = times(signal.flatten(0, 1), conv.weight.flatten(1).T).view(*signal.shape[:2], conv.out_channels, -1).mT
    samples = spread[:, 1:, :stride] + spread[:, :-1, stride:] if module.left_pad else spread
    return samples.flatten(1, 2) + conv.bias


def decode(code2wav: Any, codes: Sequence[Tensor], left_context: int | Sequence[int] = 0) -> list[Tensor]:
    """Whole waveforms, less the samples that each row's first `left_context` frames give alone."""
    contexts = [left_context] * len(codes) if isinstance(left_context, int) else left_context
    state, rows = WaveformState(code2wav), [torch.as_tensor(each) for each in codes]
    if len(contexts) != len(rows) or not all(0 <= n <= row.shape[-1] for n, row in zip(contexts, rows, strict=True)):
        raise DataError("left_context is a number of each row's leading frames: one for all rows, or one for each")
    # In pieces, since the widest layer holds 1,920 samples of 96 channels for every frame.
    longest, piece = max((row.shape[-1] for row in rows), default=0), 100
    pieces = [state.decode([row[..., at : at + piece] for row in rows]) for at in range(0, max(1, longest), piece)]
    whole = [torch.cat(each) for each in zip(*pieces, strict=True)]
    return [sound[samples_of(state.config, frames) :] for sound, frames in zip(whole, contexts, strict=True)]
