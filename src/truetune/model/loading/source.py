"""Finding a model's files, in a folder or on the hub, and reading everything but its weights."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig

from truetune.errors import BadInput, join_names, one_line
from truetune.model.loading import adapter_advice, hub, spare
from truetune.model.loading.adapter_advice import ADAPTER_CONFIG
from truetune.model.loading.quantised import Quantisation
from truetune.model.loading.vocabulary import reading_fault, require_vocabulary

TRUST = "Read it, and if you trust it, set model.trust_remote_code to true."
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_READ_BY_EVERY_TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_TEMPLATES = "additional_chat_templates"
_COMPANIONS = (
    *_READ_BY_EVERY_TOKENIZER,
    "chat_template.json",
    "generation_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)
_OF_A_TOKENIZER = re.compile(r"(?!.*\.py$)(.*(token|vocab|merges|chat_template).*|.*\.(model|spm))")


@dataclass(frozen=True)
class Source:
    """A model at one revision. `folder` holds the files that have been fetched so far."""

    name: str  # hub id or absolute path: what an adapter calls its base
    folder: Path
    revision: str | None  # the commit, for a model on the hub
    overlay: Mapping[str, Path] = field(default_factory=dict)  # files that take the place of its own
    words: "Source | None" = None  # another model, whose tokenizer takes the place of its own
    skipped: set[str] = field(default_factory=set, compare=False)  # offline: files that it has or may have

    def file(self, name: str, is_needed: bool = True) -> Path | None:
        """Return a file's path, after downloading it if need be. None means that the model has no such file.

        Offline, a file that is not cached is refused, unless the run can do without it: see `spare` and `is_needed`.
        """
        if self.words and _OF_A_TOKENIZER.fullmatch(name):
            return self.words.file(name, is_needed)
        path = self.overlay.get(name) or self.folder / name
        if path.is_file() or self.revision is None:
            return path if path.is_file() else None
        try:
            return hub.fetch(self.name, self.revision, name)
        except hub.NotCached as missing:
            if is_needed and not spare.is_spare(name, self.folder, missing.exists):
                raise BadInput(missing.advice(self.folder)) from None
            self.skipped.add(name)
            return None

    def is_known_to_have(self, name: str) -> bool:
        """Tell whether the model has a file. Offline, one of which the cache knows nothing counts as absent."""
        if self.revision is None:
            return (self.folder / name).is_file()
        try:
            return hub.fetch(self.name, self.revision, name) is not None
        except hub.NotCached as missing:
            return missing.exists

    def remarks(self) -> list[str]:
        """Return a note on the files that the run has gone without so far, because it is offline."""
        notes = self.words.remarks() if self.words else []
        if self.skipped:
            notes.append(
                f"HF_HUB_OFFLINE is set, and the cache lacks {join_names(sorted(self.skipped), 8)}. Training does not "
                f"need them, and the export goes without any that {self.name} has."
            )
        return notes

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's content, or nothing when there is no such file."""
        if (path := self.file(name)) is None:
            return {}
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise BadInput(f"{path} is not valid JSON: {error}.") from None
        if not isinstance(content, dict):
            raise BadInput(f"{path} must hold a JSON object.")
        if name == "config.json" and "configuration_files" in content:
            raise BadInput(
                f"{path} has configuration_files, so transformers would read another file in its place. "
                "In a copy of the model, make that file the config.json."
            )
        if name == "config.json" and not isinstance(content.get("auto_map", {}), dict):
            raise BadInput(f"The auto_map in {path} must map class names to module.Class.")
        return content

    def companions(self, tokenizer: Any) -> dict[str, Path]:
        """The files of the tokenizer, the processor and generation."""
        names = [*_COMPANIONS, *(tokenizer.vocab_files_names.values() if tokenizer is not None else ())]
        names += (self.words or self)._additional_templates()
        return {name: path for name in names if (path := self.file(name))}

    def _additional_templates(self) -> list[str]:
        present = [str(path.relative_to(self.folder)) for path in self.folder.glob(f"{_TEMPLATES}/*")]
        listed = hub.listing(self.name, self.revision) if self.revision else None
        return sorted({*present, *(name for name in listed or () if name.startswith(f"{_TEMPLATES}/"))})

    @property
    def has_tokenizer(self) -> bool:
        return any(self.file(name) for name in _TOKENIZER_FILES)

    def quantisation(self) -> Quantisation | None:
        return Quantisation.of(self.read_json("config.json"), self.name)

    def config(self) -> Any:
        """In transformers' own class, and of the model as it is once dequantised."""
        raw = self.read_json("config.json")
        if str(raw.get("model_type")) not in CONFIG_MAPPING:
            cause = f"needs the model's own code. {TRUST}" if "auto_map" in raw else "transformers lacks."
            raise BadInput(f"{self.name} has the model_type {raw.get('model_type')}, which {cause}")
        try:
            home = self.overlay["config.json"].parent if "config.json" in self.overlay else self.folder
            config = AutoConfig.from_pretrained(home, trust_remote_code=False)
            sections = (config, config.get_text_config())
        except Exception as error:
            raise BadInput(f"transformers refuses the config.json of {self.name}: {one_line(error)}") from None
        for section in sections:
            vars(section).pop("quantization_config", None)
        return_outputs_by_name(config)
        return config

    def tokenizer(self, config: Any, own_class: Any = None) -> Any:
        """None for a model without one. transformers would make up an empty tokenizer instead."""
        if self.words:
            return self.words.tokenizer(None)
        if not self.has_tokenizer:
            return None
        # transformers also takes a file that it cannot download for one that is absent, so they are fetched here.
        for name in (*_READ_BY_EVERY_TOKENIZER, *self._additional_templates()):
            self.file(name)
        tokenizer = self._load_tokenizer(config, own_class)
        unread = [name for name in tokenizer.vocab_files_names.values() if not (self.folder / name).is_file()]
        fetched = [name for name in unread if self.revision and self.file(name)]
        if fetched:
            tokenizer = self._load_tokenizer(config, own_class)
        if own_class is None:  # a model's own code may keep its vocabulary anywhere
            require_vocabulary(tokenizer, self.name, self.file)
        return tokenizer

    def _load_tokenizer(self, config: Any, own_class: Any) -> Any:
        try:
            if own_class:
                return own_class.from_pretrained(self.name, revision=self.revision)
            return AutoTokenizer.from_pretrained(
                self.name, revision=self.revision, config=config, trust_remote_code=False
            )
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise BadInput(f"The tokenizer of {self.name} needs its own code. {TRUST}") from None
            cause = ("tiktoken" in str(error) and reading_fault(self.folder)) or one_line(error)
            raise BadInput(f"Cannot load the tokenizer of {self.name}: {cause}") from None

    def stop_ids(self, config: Any) -> list[int]:
        """Where `generate` stops. It reads the model's config only when there is no generation config."""
        settings = self.read_json("generation_config.json") or config.get_text_config().to_dict()
        ids = settings.get("eos_token_id")
        ids = [] if ids is None else list(ids) if isinstance(ids, list | tuple) else [ids]
        if not all(isinstance(token, int) for token in ids):
            raise BadInput(f"The eos_token_id of {self.name} must be a token id or a list of them, not {ids}.")
        return ids

    def adapter_base(self) -> "Source | None":
        """None for a whole model."""
        if not (adapter := self.read_json(ADAPTER_CONFIG)):
            return None
        return locate(str(adapter.get("base_model_name_or_path")), adapter.get("revision"), key="The adapter's base")

    def weight_files(self) -> list[Path]:
        for name in spare.WEIGHT_FILES:
            if path := self.file(name):
                return [path]
            if index := self.read_json(f"{name}.index.json"):
                shards = {shard: self.file(shard) for shard in sorted(set(index.get("weight_map", {}).values()))}
                if lost := [shard for shard, path in shards.items() if path is None]:
                    raise BadInput(f"{self.name} lacks {', '.join(lost)}, named in its {name}.index.json.")
                return [path for path in shards.values() if path]
        raise BadInput(
            f"Found no weights for {self.name} ({' or '.join(spare.WEIGHT_FILES)}). "
            "To train from its config alone, set model.init to random."
        )


def locate(name: str, revision: str | None = None, key: str = "model.name", first: str = "config.json") -> Source:
    """A commit that is in the cache needs no network. `key` of the recipe names it, and it must have `first`."""
    folder = Path(name).expanduser()
    if os.path.isdir(folder):  # noqa: PTH112 (pathlib raises on a very long name)
        if (folder / first).is_file():
            return Source(str(folder.resolve()), folder.resolve(), None)
        if first == "config.json" and (folder / ADAPTER_CONFIG).is_file():
            raise _only_an_adapter(Source(str(folder), folder, None), key)
        raise BadInput(f"{key}: the folder {name} has no {first}. It is no model.")
    if os.path.exists(folder):  # noqa: PTH110
        raise BadInput(f"{key}: {name} is a file. Name the model's folder.")
    try:
        snapshot = hub.snapshot(name, revision, key, first)
    except hub.NoSuchFile as refusal:
        if first != "config.json":
            raise
        try:
            snapshot = hub.snapshot(name, revision, key, ADAPTER_CONFIG)
        except BadInput:
            raise refusal from None
        raise _only_an_adapter(Source(name, snapshot, snapshot.name), key) from None
    return Source(name, snapshot, snapshot.name)


def _only_an_adapter(source: Source, key: str) -> BadInput:
    base = str(source.read_json(ADAPTER_CONFIG).get("base_model_name_or_path") or "BASE")
    return BadInput(f"{key}: {adapter_advice.only_an_adapter(source.name, base)}")


def return_outputs_by_name(config: Any) -> None:
    """Switch `return_dict` on in all parts. Without it most models fail on the tuples of their own inner modules."""
    config.return_dict = True
    for key in config.sub_configs:
        section = getattr(config, key, None)
        if isinstance(section, PreTrainedConfig):
            return_outputs_by_name(section)


def pad_token(config: Any) -> int:
    """Some models treat their own differently from any other, so it is that where they have one."""
    token = getattr(config.get_text_config(), "pad_token_id", None)
    return token if isinstance(token, int) and 0 <= token < vocabulary(config) else 0


def vocabulary(config: Any) -> int:
    """How many token ids the model knows."""
    return config.get_text_config().vocab_size


def context_length(config: Any) -> int | None:
    """None for a model without a limit."""
    keys = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    lengths = (getattr(config.get_text_config(), key, None) for key in keys)
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)
