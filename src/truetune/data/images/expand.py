"""Replace the one placeholder token for each image in a sample with the tokens that the processor produces."""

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


class ImageExpander:
    """The decoded images of one chat, which it expands into that chat's samples."""

    def __init__(
        self, vision_processor: VisionProcessor, chat: Chat, cut: int | None, remarks: set[str], paths: set[str]
    ) -> None:
        """Load the chat's images. `cut` is the length at which samples will be truncated, if they will be.

        Notes for the user are added to `remarks`, and the paths of the image files to `paths`.
        """
        self._vision_processor = vision_processor
        self._max_length = cut
        self._remarks = remarks
        self._files: list[files.ImageFile] = []
        self._images: list[Any] = []
        for message in chat.messages:
            for _, value in message.images:
                file, name = files.find(value, chat.folder, vision_processor.may_fetch, paths.add)
                self._files.append(file)
                self._images.append(files.decode(file.read(), name, remarks.add))

    def of(self, samples: Sequence[Sample], turns: Sequence[Turn]) -> list[Sample]:
        """Return the samples with their images expanded. Each span of targets is the reply of the next turn."""
        turns_with_prompts = zip(turns, prompts(turns), strict=True)
        kept = []
        for sample in samples:
            replies = [(span, *next(turns_with_prompts)) for span in sample.replies]
            expanded = self._expanded(sample, replies)
            if len(expanded):
                kept.append(expanded)
        if not kept:
            raise Empty(f"its images leave no room for a reply within {self._max_length:,} tokens, and are never cut")
        return kept

    def _expanded(self, original: Sample, replies: Sequence[tuple[range, Turn, str]]) -> Sample:
        """Rebuild a sample reply by reply. `replies` has each reply's span in `original`, its turn and its prompt."""
        sample = original.head(0)
        copied = 0  # how many tokens of `original` the new sample covers
        image_count = 0
        for span, turn, prompt in replies:
            if turn.images > image_count:
                ids, _, inputs = self._vision_processor.process(prompt, self._images[: turn.images])
                if self._max_length and len(ids) >= self._max_length:
                    self._remarks.add(f"some replies dropped: their images end after {self._max_length:,} tokens")
                    break
                if not np.array_equal(ids[: len(sample)], sample.input_ids):
                    raise RowError("the processor writes its earlier turns differently once there is a later image")
                image_tokens = int((ids == self._vision_processor.token).sum())
                image_files = self._files[: turn.images]
                image_bytes = sum(file.size for file in image_files)
                sizes = patches.count(inputs, self._vision_processor.config.vision_config, image_tokens, image_bytes)
                labels = np.pad(sample.labels, (0, len(ids) - len(sample)), constant_values=IGNORE)
                sample = Sample(ids, labels, SampleImages.of(self._vision_processor, prompt, image_files), sizes)
                copied = span.start
                image_count = turn.images
            ids = np.concatenate([sample.input_ids, original.input_ids[copied : span.stop]])
            labels = np.concatenate([sample.labels, original.labels[copied : span.stop]])
            sample = replace(sample, input_ids=ids, labels=labels)
            copied = span.stop
        return sample
