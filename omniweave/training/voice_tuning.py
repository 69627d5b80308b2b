"""Whether a run tunes the voice, from its data and its model, whichever of them comes first."""

from dataclasses import dataclass, field

from torch import nn

from omniweave.errors import DataError, SetupError
from omniweave.modeling.voice import Voice, refuse_context_parallelism, require
from omniweave.training.checks import NO_SPEECH
from omniweave.training.schedule import Deal


@dataclass
class VoiceTuning:
    deal: Deal
    default_speaker: str | None
    is_asked_for: bool
    speakers: set[str] = field(default_factory=set)  # of the datasets packed so far
    voice: Voice | None = None
    is_attached: bool = False

    def add_speakers(self, names: set[str]) -> None:
        self.speakers |= {name or self.default_speaker or "" for name in names}
        self._settle()

    def attach(self, voice: Voice | None) -> None:
        self.voice, self.is_attached = voice, True
        if voice is not None and voice.is_asked_for:
            if not self.deal.speech_weight:
                raise SetupError("the talker is to be tuned, but speech_weight is 0")
            self.is_asked_for = True
        self._settle()

    def check_for_speech(self, has_speech: bool) -> None:
        if self.is_asked_for and not has_speech:
            raise DataError(NO_SPEECH)

    def reaches(self, module: nn.Module) -> bool:
        return self.deal.speaks and self.voice is not None and module is self.voice.module

    def _settle(self) -> None:
        self.deal.speaks = self.is_asked_for or bool(self.speakers)
        if self.deal.speaks:
            refuse_context_parallelism(self.deal.cp_size)
            if self.is_attached:
                require(self.voice).check_speakers(sorted(self.speakers))
