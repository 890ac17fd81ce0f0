"""A loaded model that continues a prompt."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, TextStreamer

from truetune.checkpoint.moved import moved_base
from truetune.model.loading.source import Source, context_length, locate
from truetune.standalone.loading import pretrained, without_bars
from truetune.standalone.stock_attention import bounded_attention


@dataclass(frozen=True)
class HFGenerator:
    model: Any  # peft's wrapper, for an adapter
    settings: Any  # the GenerationConfig

    @staticmethod
    def load(folder: Path, base: Source | None, trust: bool, sees: bool, placement: Any) -> "HFGenerator":
        """`base` is an adapter's, and `placement` a `device_map`. A CPU computes in fp32, a GPU in the stored type."""
        name, revision = (base.name, base.revision or "main") if base else (str(folder), "main")
        with _quietly():
            dtype = "auto" if torch.cuda.is_available() else torch.float32
            model = pretrained(name, trust, revision, sees, dtype=dtype, device_map=placement)
            # peft ignores an adapter's own, which knows where the trained template stops.
            has_own = (folder / "generation_config.json").exists()
            settings = GenerationConfig.from_pretrained(folder) if has_own else model.generation_config
            if base:
                from peft import PeftModel

                model = PeftModel.from_pretrained(model, folder)
        return HFGenerator(model.eval(), settings)

    def answer(self, inputs: Mapping[str, torch.Tensor], **options: Any) -> list[int]:
        """The new tokens. It takes the likeliest unless `options` say otherwise."""
        inputs = {key: value.to(self.model.device) for key, value in inputs.items()}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        options = {"do_sample": False, "repetition_penalty": 1.0, "num_beams": 1} | options
        with _quietly(), torch.no_grad(), bounded_attention(self.model):
            output = self.model.generate(**inputs, generation_config=self.settings, **options)
        return output[0, inputs["input_ids"].shape[1] :].tolist()

    @property
    def is_adapted(self) -> bool:
        return hasattr(self.model, "disable_adapter")

    def room(self, prompt: int) -> int:
        """For new tokens after so many."""
        return (context_length(self.model.config) or 1 << 30) - prompt

    def has_ended(self, tokens: list[int]) -> bool:
        stops = self.settings.eos_token_id
        return bool(tokens) and tokens[-1] in (stops if isinstance(stops, list) else [stops])


def base_under(folder: Path) -> Source | None:
    """None for a whole model."""
    if moved := moved_base(folder):
        return locate(str(moved.own), key="The adapter's base")
    return Source(str(folder), folder, None).adapter_base()


class Stream(TextStreamer):  # type: ignore[misc]
    """Passes text on as soon as its characters are whole."""

    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._write = write

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text)


@contextmanager
def _quietly() -> Iterator[None]:
    with without_bars(), warnings.catch_warnings(action="ignore"):
        yield
