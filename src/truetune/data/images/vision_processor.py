"""The model's processor, and what a sample keeps in order to ask it again in its step."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from truetune.data.images.files import ImageFile, decode
from truetune.data.read.record import RowError
from truetune.errors import RunFailed, one_line

Tensors = dict[str, torch.Tensor]
_OF_THE_TEXT = ("input_ids", "attention_mask", "labels")


def lacks_its_start(tokenizer: Any, prompt: str) -> bool:
    """A processor then lets the tokenizer add its special tokens to a chat, which a tokenizer alone never does."""
    return not (tokenizer.bos_token and prompt.startswith(tokenizer.bos_token))


@dataclass(frozen=True)
class VisionProcessor:
    """Of a model that takes images."""

    load: Callable[[], Any]  # the processor, which needs Pillow, and so is left alone until there is an image
    folder: Path  # of the processor's files, named by their digest
    config: Any  # the model's
    template: str | None  # the processor's, if it has one of its own
    may_fetch: bool

    @cached_property
    def processor(self) -> Any:
        return self.load()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "processor"}

    @property
    def token(self) -> int | None:
        """The one whose embedding an image replaces."""
        ids = (getattr(self.config, name, None) for name in ("image_token_id", "image_token_index"))
        return next((token for token in ids if isinstance(token, int)), None)

    def process(self, text: str, images: Sequence[Any]) -> tuple[np.ndarray, Tensors, Tensors]:
        """The prompt's tokens, the inputs [tokens, ...] that have a value for each, and the other inputs."""
        processor = self.processor
        try:
            opens = lacks_its_start(processor.tokenizer, text)
            found = processor(text=[text], images=[list(images)], add_special_tokens=opens, return_tensors="pt")
            ids = found["input_ids"][0].numpy().astype(np.int32)
            inputs = {key: torch.as_tensor(value) for key, value in found.items() if key not in _OF_THE_TEXT}
        except Exception as error:
            raise RowError(f"the processor refuses it: {one_line(error)}") from None
        maybe = inputs.keys() - set(processor.image_processor.model_input_names)
        by_token = {key: value[0] for key, value in inputs.items() if key in maybe and value.shape[:2] == (1, len(ids))}
        return ids, by_token, {key: value for key, value in inputs.items() if key not in by_token}


@dataclass(frozen=True)
class SampleImages:
    """A sample's images. Until its step they are a record, which may lie on the disk."""

    vision_processor: VisionProcessor
    record: bytes | memoryview

    @staticmethod
    def of(vision_processor: VisionProcessor, text: str, files: Sequence[ImageFile]) -> "SampleImages":
        """`text` is the sample's last prompt with a new image, as the template writes it."""
        header = {"text": text, "files": [[file.digest, file.size, file.path] for file in files]}
        content = json.dumps(header).encode()
        return SampleImages(
            vision_processor, b"".join([len(content).to_bytes(8, "little"), content, *(f.content for f in files)])
        )

    @property
    def text(self) -> str:
        return self._parsed[0]

    @property
    def files(self) -> list[ImageFile]:
        return self._parsed[1]

    def self_contained(self) -> "SampleImages":
        """With the bytes of its files."""
        return SampleImages.of(
            self.vision_processor, self.text, [replace(f, path=None, content=_read(f)) for f in self.files]
        )

    def images(self) -> list[Any]:
        return [decode(_read(file)) for file in self.files]

    def inputs(self, tokens: np.ndarray) -> tuple[Tensors, Tensors]:
        """Those with a value for each of `tokens`, and the others. What follows the prompt is text, like its end."""
        try:
            ids, by_token, others = self.vision_processor.process(self.text, self.images())
        except RowError as fault:
            raise RunFailed(f"A sample can no longer be made: {fault}.") from None
        if not np.array_equal(ids[: len(tokens)], tokens[: len(ids)]):
            raise RunFailed("The processor now gives a sample other tokens than when the data was prepared.")
        places = torch.arange(len(tokens)).clamp(max=len(ids) - 1)
        return {key: value[places] for key, value in by_token.items()}, others

    @cached_property
    def _parsed(self) -> tuple[str, list[ImageFile]]:
        start = 8 + int.from_bytes(self.record[:8], "little")
        header, files = json.loads(bytes(self.record[8:start])), []
        for digest, size, path in header["files"]:
            files.append(ImageFile(digest, size, path, self.record[start : (start := start + size * (not path))]))
        return header["text"], files


def _read(file: ImageFile) -> bytes:
    try:
        return file.read()
    except RowError as fault:
        raise RunFailed(f"A sample can no longer be made: {fault}.") from None
