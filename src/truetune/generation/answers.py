"""What the model answers to a few validation prompts, before training and after. For the report."""

import gc
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from truetune.data.samples import Sample, Samples
from truetune.errors import Stopped, one_line
from truetune.generation.generator import HFGenerator, base_under
from truetune.monitor.preview import decoded
from truetune.standalone import host

MOST_TOKENS = 64
_SECONDS = 20  # for one answer
_USABLE_SHARE = 0.5  # of the free memory


@dataclass(frozen=True)
class Models:
    export: Path
    base: Path | None  # None if plain transformers cannot load it
    parameters: int
    trust: bool
    tokenizer: Any


def before_and_after(models: Models, validation: Samples | None, number: int, device: torch.device) -> dict[str, Any]:
    """The content of answers.json. Its `remark` says how they came about, or why there are none."""
    if not (validation and number):
        return _without("report.answers is 0" if validation else "the recipe has no data.validation")
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host.free_memory()
    if 4 * models.parameters > _USABLE_SHARE * free:
        return _without("the model is too large for one device. `truetune chat` spreads it over several")
    chosen = validation.select(np.unique(np.linspace(0, len(validation) - 1, number).astype(np.int64)))
    cases = [_split(chosen[n]) for n in range(len(chosen))]
    try:
        before, after = _answers(models, cases, bool(validation.vision_processor), device)
    except Stopped:
        raise
    except Exception as error:  # a model's own code may train well, and yet not generate
        return _without(f"generation fails with {one_line(error)}")
    answers = [
        {
            "place": chosen.select(np.array([n])).rows(),
            "prompt": decoded(prompt, models.tokenizer),
            "expected": decoded(Sample(reply, reply), models.tokenizer),
            "before": before[n] if before else None,
            "after": after[n],
        }
        for n, (prompt, reply) in enumerate(cases)
    ]
    return {"answers": answers, "remark": f"The likeliest token each time, for up to {MOST_TOKENS} tokens."}


def _without(reason: str) -> dict[str, Any]:
    return {"answers": [], "remark": f"There are none: {reason}."}


def _split(sample: Sample) -> tuple[Sample, np.ndarray]:
    """Before and in its last reply. Plain text has no prompt, so its beginning serves as one."""
    last = sample.replies[-1]
    start = last.start if last.start > 1 else max(1, len(sample) - MOST_TOKENS, len(sample) // 2)
    return sample.head(start), sample.input_ids[start : last.stop]


def _answers(
    models: Models, cases: list[tuple[Sample, np.ndarray]], sees: bool, device: torch.device
) -> tuple[list[str], list[str]]:
    def texts(generator: HFGenerator, is_bare: bool = False) -> list[str]:
        found = []
        for prompt, reply in cases:
            inputs = {"input_ids": torch.tensor(prompt.input_ids).long()[None], **prompt.image_inputs()}
            room = min(MOST_TOKENS, 2 * len(reply) + 8, generator.room(len(prompt)))
            with generator.model.disable_adapter() if is_bare else nullcontext():
                tokens = np.array(generator.answer(inputs, max_new_tokens=room, max_time=_SECONDS))
            found.append(
                decoded(Sample(tokens, tokens), models.tokenizer) + " …" * (not generator.has_ended(tokens.tolist()))
            )
        return found

    after = texts(
        generator := HFGenerator.load(models.export, base_under(models.export), models.trust, sees, {"": device})
    )
    if generator.is_adapted:
        return texts(generator, is_bare=True), after
    settings = generator.settings
    del generator
    gc.collect()
    if models.base is None:
        return [], after
    return texts(
        HFGenerator(HFGenerator.load(models.base, None, models.trust, sees, {"": device}).model, settings)
    ), after
