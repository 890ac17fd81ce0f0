"""From examples of any shape to samples, with the model's tokenizer and template."""

import datetime
import hashlib
import json
import math
import os
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from truetune.data.chat import choice
from truetune.data.chat.encode import Encoder, Encoding
from truetune.data.chat.flags import FlagError
from truetune.data.chat.messages import Chat
from truetune.data.chat.omissions import Omission, Omissions
from truetune.data.chat.template import Template, token_pattern
from truetune.data.chat.turns import Turn, turns, with_sampled_reasoning
from truetune.data.images.expand import Expansion
from truetune.data.images.vision_processor import VisionProcessor, lacks_its_start
from truetune.data.lost_text import LostText, TextCheck
from truetune.data.prompt_stats import PromptStats
from truetune.data.read.record import Overlong, Passage, RowError
from truetune.data.rows.shapes import Continuation, Example
from truetune.data.samples import IGNORE, Sample
from truetune.errors import BadInput, one_line
from truetune.recipe.schema import Data

_MOST_THREADS = 16

Rendered = tuple[list[Sample], set[str]]  # with what the user should know about the row


class Renderer:
    def __init__(
        self, data: Data, tokenizer: Any, stop_ids: Collection[int], vision_processor: VisionProcessor | None = None
    ) -> None:
        """`stop_ids` are those at which the model stops now. `tokenizer` is None for a model without one."""
        self._data, self.tokenizer, self.vision_processor = data, tokenizer, vision_processor
        self._stop_ids = sorted(stop_ids)
        self.templates = choice.chosen_templates(
            data, tokenizer, vision_processor.template if vision_processor else None
        )
        choice.require_known_args(data, self.templates)
        self._compiled: dict[str, tuple[Template, Omissions]] = {}
        self.used_plain_template, self.habits = False, PromptStats()
        self.image_paths: set[str] = set()  # those that rows have named, whether or not they were of use
        self._far_too_long = max(8 * data.max_length, 20_000) if data.max_length else math.inf  # characters

    def digest(self) -> str:
        """Of everything here that decides the tokens."""
        tokenizer, data = self.tokenizer, self._data
        parts: list[Any] = [
            self.templates,
            data.chat_template == choice.NONE,
            data.template_args,
            data.train_on,
            data.allow_omissions,
            self._stop_ids,
        ]
        if self.vision_processor:
            parts += [self.vision_processor.folder.name, self.vision_processor.may_fetch]
        if any("strftime_now" in text for text in self.templates.values()):
            parts.append(str(data.date))
        if tokenizer is not None:
            backend = getattr(tokenizer, "backend_tokenizer", None)
            rules = backend.to_str() if backend else [type(tokenizer).__name__, tokenizer.get_vocab()]
            parts += [rules, tokenizer.special_tokens_map, getattr(tokenizer, "sanitize_control_tokens", False)]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

    def take_stop_ids(self) -> list[int]:
        """The tokens that ended what was rendered since the last call."""
        if self.tokenizer is None:
            return []
        found, self._encoder.stop_ids = sorted(self._encoder.stop_ids), set()
        return found

    def render_all(self, examples: Sequence[Example | RowError]) -> list[Rendered | RowError]:
        """One result for each, in order. Their texts are tokenised, and their images read, on all cores."""
        results, found = self._encode_all(examples)
        chats = {n: chat for n, chat in enumerate(examples) if isinstance(chat, Chat) and chat.images}

        def finished(number: int) -> Rendered | RowError:
            if isinstance(result := results[number], RowError) or isinstance(examples[number], Sample):
                return result
            samples, remarks = result
            written = samples
            if self.vision_processor and number in chats:
                cut = self._data.max_length if self._data.overlong == "truncate" else None
                try:
                    samples = Expansion(self.vision_processor, chats[number], cut, remarks, self.image_paths).of(
                        samples, found[number]
                    )
                except RowError as fault:
                    return fault
            return self._finish(samples, written), remarks

        if not (
            chats and self.vision_processor and self.vision_processor.processor
        ):  # it is loaded once, before the threads ask for it
            return [finished(number) for number in range(len(examples))]
        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:
            return list(threads.map(finished, range(len(examples))))

    def _encode_all(
        self, examples: Sequence[Example | RowError]
    ) -> tuple[dict[int, Rendered | RowError], dict[int, list[Turn]]]:
        """Each image is one placeholder still. Also the turns of each."""
        results: dict[int, Rendered | RowError] = {}
        started: dict[int, tuple[Encoding, list[str], set[str]]] = {}
        found: dict[int, list[Turn]] = {}
        texts: list[str] = []
        for number, example in enumerate(examples):
            if isinstance(example, RowError | Sample):
                results[number] = example if isinstance(example, RowError) else ([example], set())
                continue
            try:
                encoding, remarks, found[number] = self._start(example)
                wanted = next(encoding)
                for text in wanted:
                    text.encode()
            except RowError as fault:
                results[number] = fault
            except UnicodeEncodeError:
                results[number] = RowError("it holds half of a surrogate pair, which is no character")
            else:
                started[number] = encoding, wanted, remarks
                texts += wanted
        try:
            encoded = iter(self._encoder.encode_all(texts) if texts else ())
        except Exception as error:  # some tokenizers raise where others give an unknown token
            if len(started) == 1:
                return results | dict.fromkeys(
                    started, LostText(f"the tokenizer fails on it: {one_line(error)}")
                ), found
            for number in started:
                results[number] = self._encode_all([examples[number]])[0][0]
            return results, found
        if texts:
            self._text_check.learn(texts)
        for number, (encoding, wanted, remarks) in started.items():
            ids = [next(encoded) for _ in wanted]
            try:
                for text, own in zip(wanted, ids, strict=True):
                    self._text_check.require_kept(text, own)
                encoding.send(ids)
            except StopIteration as done:
                results[number] = done.value, remarks
            except RowError as fault:
                results[number] = fault
        return results, found

    def _start(self, example: Chat | Continuation | Passage) -> tuple[Encoding, set[str], list[Turn]]:
        if self.tokenizer is None:
            raise BadInput("The model has no tokenizer, so its data has to be tokenised rows (input_ids).")
        if not isinstance(example, Chat):
            self.habits.see_text()
        if isinstance(example, Passage):
            return self._encoder.passage(*example), self._spelt([example.text]), []
        if isinstance(example, Continuation):
            self._refuse_if_far_too_long(example.prompt + example.completion, is_only_sample=True)
            return self._encoder.continuation(*example), self._spelt(example[:2]), []
        return self._start_chat(example)

    def _start_chat(self, chat: Chat) -> tuple[Encoding, set[str], list[Turn]]:
        data = self._data
        self._require_obeyed(chat)
        template, omissions = self._template(bool(chat.tools))
        chat = with_sampled_reasoning(template, chat, data.template_args)
        messages = chat.messages
        if sum(len(m.content) + len(m.reasoning) for m in messages) > self._far_too_long:
            (last,) = turns(template, chat, data.template_args, last_only=True)
            is_only = data.train_on != "replies" or sum(m.is_trained for m in messages) == 1
            self._refuse_if_far_too_long(last.added + last.reply, is_only)
        found = list(turns(template, chat, data.template_args, last_only=data.train_on != "replies"))
        missing = omissions.of(chat, found)
        if missing and not data.allow_omissions:
            raise Omission(f"the chat template leaves out {' and '.join(sorted(missing))}")
        texts = [text for m in messages for text in (m.content, m.reasoning, *(str(c.arguments) for c in m.calls))]
        remarks = self._spelt([*texts, str(chat.tools or "")])
        remarks |= {f"the chat template leaves out {what}" for what in missing}
        remarks |= {f"the chat template does not use {key}" for key in chat.template_args if key not in template.text}
        if messages[-1].role != "assistant":
            remarks.add("the messages after the last reply are not trained")
        opens = self.vision_processor is not None and lacks_its_start(self.tokenizer, found[0].added)
        if self._piece_of_an_image and any(self._piece_of_an_image in text for text in texts):
            raise RowError(f"its text spells {self._piece_of_an_image}, an image marker, and it has no image for that")
        self.habits.see_chat(chat, found[-1].args)
        return self._encoder.chat(found, opens), remarks, found

    def _require_obeyed(self, chat: Chat) -> None:
        """Refuse a chat that asks for something which the recipe or the rule for replies overrides."""
        for key in choice.RESERVED:
            if key != "add_generation_prompt" and chat.template_args.get(key):
                raise RowError(f"its chat_template_kwargs set {key}, which must be a column of its own")
        trains_all = self._data.train_on == "all"
        for number, message in enumerate(chat.messages, 1):
            flag, is_reply = message.flag, message.role == "assistant"
            if trains_all and flag and not flag.is_trained:
                raise FlagError(f"message {number}: its {flag.key} says not to train it, but data.train_on is all")
            if trains_all and is_reply and not message.is_trained:
                raise FlagError(f"message {number}: the reply is only context, but data.train_on is all")
            if not trains_all and not is_reply and flag and flag.is_trained:
                raise FlagError(
                    f"message {number}: its {flag.key} asks to train a {message.role} message, "
                    "which happens only where data.train_on is all"
                )

    def _image_token(self) -> str:
        """For a template that does not write images."""
        if not (self.vision_processor and (token := getattr(self.vision_processor.processor, "image_token", None))):
            raise RowError("the chat template does not write images")
        return str(token)

    def _refuse_if_far_too_long(self, text: str, is_only_sample: bool) -> None:
        """From its beginning alone. Rendering every turn of a huge chat, or tokenising it, would take minutes."""
        limit, policy = self._data.max_length, self._data.overlong
        if limit and len(text) > self._far_too_long and (policy == "error" or (policy == "drop" and is_only_sample)):
            beginning = text[: int(self._far_too_long)].encode(errors="replace").decode()
            if len(self._encoder.encode_all([beginning])[0]) > limit + 64:  # the cut may split a token into several
                raise Overlong(f"its {len(text):,} characters are more tokens than data.max_length ({limit:,})")

    def _finish(self, samples: list[Sample], written: list[Sample]) -> list[Sample]:
        """`written` are they before the processor has added its tokens."""
        if self._data.train_on != "all":
            return samples
        own = np.setdiff1d(
            np.concatenate([s.input_ids for s in written]),
            [(self.vision_processor and self.vision_processor.token) or -1],
        )
        return [replace(s, labels=np.where(np.isin(s.input_ids, own), s.input_ids, np.int32(IGNORE))) for s in samples]

    def _spelt(self, texts: Sequence[str]) -> set[str]:
        """Inference reads such text as the token itself, and so does training."""
        found = self._reserved.search("\0".join(texts))
        if found and getattr(self.tokenizer, "sanitize_control_tokens", False):
            raise RowError(f"its text spells the control token {found[0]}, which this tokenizer would escape")
        return {f"the text spells the control token {found[0]}, and is read as that token"} if found else set()

    def _template(self, has_tools: bool) -> tuple[Template, Omissions]:
        name = "tool_use" if has_tools and "tool_use" in self.templates else "default"
        if name not in self._compiled:
            if self._data.chat_template == choice.NONE:
                raise BadInput("data.chat_template is none, but only prompts with completions can do without one.")
            if self.templates and name not in self.templates:
                raise BadInput("The model has several chat templates and no default. Give one in data.chat_template.")
            text = self.templates.get(name) or choice.plain_template(self.tokenizer)
            stops = self.tokenizer.convert_ids_to_tokens([n for n in self._stop_ids if 0 <= n < len(self.tokenizer)])
            template = Template(
                text, self.tokenizer, self._data.date or datetime.date.today(), stops, self._image_token
            )
            self._compiled[name] = (
                template,
                Omissions(template, self._data.template_args, self._data.train_on),
            )
            self.used_plain_template = not self.templates
        return self._compiled[name]

    @cached_property
    def _piece_of_an_image(self) -> str:
        return (
            self.tokenizer.decode([self.vision_processor.token])
            if self.vision_processor and self.vision_processor.token is not None
            else ""
        )

    @cached_property
    def _encoder(self) -> Encoder:
        added = self.tokenizer.added_tokens_decoder.values()
        return Encoder(self.tokenizer, token_pattern(token.content for token in added))

    @cached_property
    def _text_check(self) -> TextCheck:
        return TextCheck(self.tokenizer, self._encoder.encode_all)

    @cached_property
    def _reserved(self) -> Any:
        """Special tokens, and the other added ones that the template writes."""
        written = " ".join(self.templates.values())
        added = self.tokenizer.added_tokens_decoder.values()
        return token_pattern(token.content for token in added if token.special or token.content in written)
