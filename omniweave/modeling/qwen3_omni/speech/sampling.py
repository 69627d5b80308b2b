"""Choosing tokens, with transformers' rules and a source of randomness for each row of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList, StopStringCriteria

from omniweave.errors import SetupError

# transformers' settings for the code predictor, which no argument reaches.
_RESIDUAL_TOP_K, _RESIDUAL_TOP_P = 50, 0.8


@dataclass(frozen=True)
class Rules:
    """What a model's `generate` makes of its arguments."""

    config: Any
    adjust: Any  # its logits processors
    is_finished: Any  # and stopping criteria

    @classmethod
    def of(cls, model: Any, **arguments: Any) -> "Rules":
        def collect(_: Any, ids: Tensor, **made: Any) -> "Rules":
            return cls(made["generation_config"], made["logits_processor"], made["stopping_criteria"])

        # Given a function to call, `generate` loses the tokenizer that stop strings need.
        if arguments.get("stop_strings") and (tokenizer := arguments.pop("tokenizer", None)) is not None:
            criteria = [
                *arguments.get("stopping_criteria", ()),
                StopStringCriteria(tokenizer, arguments["stop_strings"]),
            ]
            arguments |= {"stopping_criteria": StoppingCriteriaList(criteria), "stop_strings": None}
        rules = model.generate(**arguments, custom_generate=collect)
        if (mode := rules.config.get_generation_mode().value) not in ("greedy_search", "sample"):
            raise SetupError(f"streaming and speech are greedy or sampled; {mode} needs generate(return_audio=False)")
        if rules.config.num_return_sequences > 1:
            raise SetupError(
                "streaming and speech give one reply a row: repeat the row in place of num_return_sequences"
            )
        return rules

    def choose(self, history: Tensor, logits: Tensor, dice: "Dice") -> Tensor:
        scores = self.adjust(history, logits.to(history.device, torch.float32))
        if not self.config.do_sample:
            return scores.argmax(-1)
        cumulative = scores.softmax(-1, dtype=torch.float64).cumsum(-1)
        return torch.searchsorted(cumulative, dice.roll(1, scores.device) * cumulative[:, -1:], right=True)[:, 0]


class Dice:
    """Row `i` draws what it would draw alone with `seed + i`, whatever else uses torch's generator meanwhile."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self.generators = generators

    @classmethod
    def pair(cls, seed: int | None, rows: int) -> tuple["Dice", "Dice"]:
        """For the thinker and for the talker, so that the text does not depend on whether it is spoken."""
        first = int(torch.randint(2**31, ())) if seed is None else seed
        text, speech = (
            cls([torch.Generator().manual_seed(2 * (first + row) + stage) for row in range(rows)]) for stage in (0, 1)
        )
        return text, speech

    def roll(self, count: int, device: torch.device) -> Tensor:
        """(rows, count), uniform below one."""
        return torch.stack([torch.rand(count, generator=each) for each in self.generators]).to(device)


def choose_residual(logits: Tensor, uniform: Tensor | None) -> Tensor:
    """(rows, 1) codes; the likeliest without (rows, 1) random numbers."""
    if uniform is None:
        return logits.argmax(-1, keepdim=True)
    top, codes = logits.topk(_RESIDUAL_TOP_K)
    cumulative = top.softmax(-1, dtype=torch.float32).cumsum_(-1)
    kept = cumulative.masked_fill(cumulative < _RESIDUAL_TOP_P, 1).amin(-1, keepdim=True)
    return codes.gather(1, torch.searchsorted(cumulative, kept.mul_(uniform)))
