"""A conversation with an export, written as training wrote it."""

import datetime
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from truetune.data.chat.messages import Message
from truetune.data.chat.template import Template
from truetune.data.images import files, marks
from truetune.data.images.vision_processor import VisionProcessor, lacks_its_start
from truetune.data.read.record import RowError
from truetune.errors import BadInput, RunFailed, TruetuneError, one_line
from truetune.export.prompting import Prompting
from truetune.generation.generator import HFGenerator, Stream, base_under
from truetune.model.loading.processor import takes_images, with_vision_processor
from truetune.model.loading.remote import trust
from truetune.model.loading.remote.files import code_files
from truetune.model.loading.source import Source
from truetune.recipe.schema import Vision
from truetune.standalone.loading import load_processor


@dataclass(frozen=True)
class Options:
    system: str | None
    max_tokens: int
    temperature: float


class Conversation:
    def __init__(self, folder: Path, prompting: Prompting, options: Options, trust_code: bool) -> None:
        """`folder` holds a whole model or an adapter."""
        source = Source(str(folder), folder, None)
        adapted = base_under(folder)
        base = adapted or source
        self._prompting, self._options = prompting, options
        code = code_files(base) | code_files(source) if prompting.trust_remote_code else {}
        trust.require(code, base.name, trust_code)
        try:
            config = AutoConfig.from_pretrained(base.folder, trust_remote_code=bool(code))
            self._tokenizer = _tokenizer(source, base, config, bool(code))
            self._vision_processor: VisionProcessor | None = None
            if not code and takes_images(source, config):
                self._vision_processor = with_vision_processor(
                    source, config, self._tokenizer, Vision(), load_processor
                )[1]
            self._generator = HFGenerator.load(
                folder, adapted, bool(code), bool(self._vision_processor), "auto" if torch.cuda.is_available() else None
            )
        except TruetuneError:
            raise
        except Exception as error:
            raise BadInput(f"Cannot load {folder}: {one_line(error)}") from None
        self._template = self._choose_template()
        if options.system is not None and self._template is None:
            raise BadInput("--system needs a chat template, and this model has none.")
        self.clear()

    @property
    def is_chat(self) -> bool:
        """Otherwise each prompt is continued by itself."""
        return self._template is not None

    @property
    def takes_images(self) -> bool:
        return self._vision_processor is not None

    def clear(self) -> None:
        system = self._prompting.system if self._options.system is None else self._options.system
        self._messages = [] if system is None else [Message("system", system)]

    def ask(self, text: str, images: Sequence[str], write: Callable[[str], None]) -> bool:
        """Whether the answer came to its end. Images stand at the markers in `text`, or else before it."""
        try:
            (text + (self._options.system or "")).encode()
            question = self._question(text, images)
            inputs = self._inputs([*self._messages, question])
        except UnicodeError:
            raise BadInput("The prompt or the system message is not in UTF-8.") from None
        except RowError as fault:
            raise BadInput(f"The prompt cannot be used: {fault}.") from None
        if (room := self._generator.room(length := inputs["input_ids"].shape[1])) < 1:
            raise BadInput(f"The conversation has {length:,} tokens, which fills the model's context.")
        options: dict[str, Any] = {"max_new_tokens": min(room, self._options.max_tokens)}
        if self._options.temperature:
            options |= {"do_sample": True, "temperature": self._options.temperature}
        try:
            tokens = self._generator.answer(inputs, streamer=Stream(self._tokenizer, write), **options)
        except (OSError, TruetuneError):  # as when the reader of a pipe has left
            raise
        except Exception as error:
            raise RunFailed(f"The model fails to generate: {one_line(error)}") from None
        has_ended = self._generator.has_ended(tokens)
        if self.is_chat:
            self._messages += [
                question,
                Message("assistant", self._tokenizer.decode(tokens[: len(tokens) - has_ended])),
            ]
        return has_ended

    def _choose_template(self) -> Template | None:
        text = (self._vision_processor and self._vision_processor.template) or self._tokenizer.chat_template
        text = text.get("default") if isinstance(text, dict) else text
        if not text or not (self._prompting.is_chat or self._options.system is not None):
            return None
        date = self._prompting.date or datetime.date.today()
        return Template(
            text,
            self._tokenizer,
            date,
            (),
            lambda: str(self._vision_processor and self._vision_processor.processor.image_token),
        )

    def _question(self, text: str, images: Sequence[str]) -> Message:
        if images and not (self._vision_processor and self.is_chat):
            raise RowError("it has an image, but the model takes none")
        if not images:
            return Message("user", text)
        text = text if marks.MARKER in text else marks.MARKER * len(images) + text
        return marks.placed([Message("user", text)], list(images))[0]

    def _inputs(self, messages: Sequence[Message]) -> dict[str, torch.Tensor]:
        if self._template is None:
            text = messages[-1].content
            opens = lacks_its_start(self._tokenizer, text)
            return {"input_ids": self._tokenizer(text, add_special_tokens=opens, return_tensors="pt")["input_ids"]}
        spelt, args = [self._template.spell(message) for message in messages], self._prompting.template_args
        prompt = self._template.render(spelt, None, args, as_prompt=True)
        found = [files.find(value, Path(), may_fetch=False) for message in messages for _, value in message.images]
        if not (found and self._vision_processor):
            opens = self._vision_processor is not None and lacks_its_start(self._tokenizer, prompt)
            return {"input_ids": self._tokenizer(prompt, add_special_tokens=opens, return_tensors="pt")["input_ids"]}
        ids, by_token, others = self._vision_processor.process(
            prompt, [files.decode(file.read(), name) for file, name in found]
        )
        by_token["input_ids"] = torch.from_numpy(ids).long()
        return {key: value[None] for key, value in by_token.items()} | others


def _tokenizer(source: Source, base: Source, config: Any, trust: bool) -> Any:
    """Another trainer's adapter may come without one."""
    if (home := next((own for own in (source, base) if own.has_tokenizer), None)) is None:
        raise BadInput(f"{source.name} has no tokenizer, so it takes no text.")
    return AutoTokenizer.from_pretrained(home.name, revision=home.revision, config=config, trust_remote_code=trust)
