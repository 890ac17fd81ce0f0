"""From samples with one placeholder for each image to the tokens that the processor gives."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from truetune.data.chat.messages import Chat
from truetune.data.chat.turns import Turn, prompts
from truetune.data.images import files, patches
from truetune.data.images.vision_processor import SampleImages, VisionProcessor
from truetune.data.read.record import Empty, RowError
from truetune.data.samples import IGNORE, Sample


class Expansion:
    """Of one chat."""

    def __init__(
        self, vision_processor: VisionProcessor, chat: Chat, cut: int | None, remarks: set[str], paths: set[str]
    ) -> None:
        """`cut` is the length at which samples will be truncated. Adds to `remarks` and to `paths`."""
        self._vision_processor, self._cut, self._remarks = vision_processor, cut, remarks
        self._files: list[files.ImageFile] = []
        self._images: list[Any] = []
        for value in (value for message in chat.messages for _, value in message.images):
            file, name = files.find(value, chat.folder, vision_processor.may_fetch, paths.add)
            self._files.append(file)
            self._images.append(files.decode(file.read(), name, remarks.add))

    def of(self, samples: Sequence[Sample], turns: Sequence[Turn]) -> list[Sample]:
        """Each run of targets is the reply of the next turn."""
        rest = zip(turns, prompts(turns), strict=True)
        found = [self._expanded(sample, [(run, *next(rest)) for run in sample.replies]) for sample in samples]
        if not (kept := [sample for sample in found if len(sample)]):
            raise Empty(f"its images leave no room for a reply within {self._cut:,} tokens, and are never cut")
        return kept

    def _expanded(self, short: Sample, replies: Sequence[tuple[range, Turn, str]]) -> Sample:
        sample, done, seen = short.head(0), 0, 0
        for run, turn, prompt in replies:
            if turn.images > seen:
                ids, _, inputs = self._vision_processor.process(prompt, self._images[: turn.images])
                if self._cut and len(ids) >= self._cut:
                    self._remarks.add(f"some replies dropped: their images end after {self._cut:,} tokens")
                    break
                if not np.array_equal(ids[: len(sample)], sample.input_ids):
                    raise RowError("the processor writes its earlier turns differently once there is a later image")
                tokens, own = int((ids == self._vision_processor.token).sum()), self._files[: turn.images]
                cost = patches.count(
                    inputs, self._vision_processor.config.vision_config, tokens, sum(f.size for f in own)
                )
                labels = np.pad(sample.labels, (0, len(ids) - len(sample)), constant_values=IGNORE)
                sample = Sample(ids, labels, SampleImages.of(self._vision_processor, prompt, own), cost)
                done, seen = run.start, turn.images
            ids, labels = (
                np.concatenate([getattr(sample, key), getattr(short, key)[done : run.stop]])
                for key in ("input_ids", "labels")
            )
            sample, done = replace(sample, input_ids=ids, labels=labels), run.stop
        return sample
