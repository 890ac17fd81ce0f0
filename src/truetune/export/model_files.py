"""The export's files other than weights. They are the source's own, edited only where training changed a fact."""

import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoTokenizer

from truetune.errors import BadInput, join_names
from truetune.files.durable import write_json
from truetune.files.hashing import file_sha256
from truetune.model.loading.quantised import without_quantisation
from truetune.model.loading.remote.files import code_files
from truetune.model.loading.source import Source
from truetune.standalone.measure import describe_tokenizer

_SETTINGS = "tokenizer_config.json"
_TRIAL_TEXT = "It's 12345 naïve  words.\n\n\tЖи, 好!"


@dataclass(frozen=True)
class ModelFiles:
    """Gathered before training, so that writing them needs no network."""

    sources: list[str]  # those of the base model, without its code
    files: dict[str, Path]  # to copy
    edited: dict[str, dict[str, Any]]
    config: dict[str, Any]
    template: str | None  # in the place of the source's
    stop_ids: list[int]
    new_stop_ids: list[int]  # those at which the source does not stop
    tokenizer_class: Any = None  # that of training, if the tokenizer's own files do not name it

    def write(self, folder: Path, config: dict[str, Any] | None) -> None:
        for name, path in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
        for name, content in self.edited.items():
            write_json(folder / name, content)
        if self.template:
            (folder / "chat_template.jinja").write_text(self.template, "utf-8")
        if config:
            write_json(folder / "config.json", config)
        if self.tokenizer_class and type(_plain_tokenizer(folder)) is not self.tokenizer_class:
            _name_tokenizer_class(folder, self.tokenizer_class)

    def require_same_tokenizer(self, tokenizer: Any) -> None:
        """Refuse a tokenizer that transformers would load differently beside this model's config."""
        with tempfile.TemporaryDirectory() as folder:
            self.write(Path(folder), self.config)
            loaded = _plain_tokenizer(Path(folder))
        if loaded is None or type(loaded) is type(tokenizer):
            return
        found, expected = (describe_tokenizer(own, [_TRIAL_TEXT]) for own in (loaded, tokenizer))
        if any(found[key] != expected[key] for key in ("vocabulary", "encodings")):
            raise BadInput(
                f"model.tokenizer: beside a {self.config.get('model_type')} model, transformers loads these files as "
                f"a {type(loaded).__name__}, which gives other tokens. The export could not carry this tokenizer. "
                "Use one that was made for this type of model."
            )


def gather(source: Source, config: Any, tokenizer: Any, template: str | None, stop_ids: Sequence[int]) -> ModelFiles:
    """`template` is the one trained on, if it is not the model's own. `stop_ids` end what is trained."""
    files = source.companions(tokenizer)
    sources = list(files)
    files |= code_files(source, elsewhere=False)  # also code that was not used, since the config names it
    raw, generation = without_quantisation(source.read_json("config.json")), source.read_json("generation_config.json")
    sections = [raw, *(section for key in config.sub_configs if isinstance(section := raw.get(key), dict))]

    known = source.stop_ids(config)
    new = [token for token in stop_ids if token not in known]
    stops = [*new, *known]
    edited = {}
    if template:  # no copy of the old one may stay, since tools differ in which they prefer
        files = {name: path for name, path in files.items() if "chat_template" not in name}
        if "chat_template" in (settings := source.read_json("tokenizer_config.json")):
            edited["tokenizer_config.json"] = {**settings, "chat_template": template}
    if new or (stops and not generation):
        text = config.get_text_config()
        others = {
            key: value for key in ("bos_token_id", "pad_token_id") if (value := getattr(text, key, None)) is not None
        }
        base = {key: value for key, value in (generation or others).items() if key != "_from_model_config"}
        edited["generation_config.json"] = {**base, "eos_token_id": stops if len(stops) > 1 else stops[0]}
    if new:
        for section in [section for section in sections if "eos_token_id" in section] or [raw]:
            section["eos_token_id"] = stops if isinstance(section.get("eos_token_id"), list) else new[0]
        # A template that prints `eos_token` would write other prompts if that changed.
        if tokenizer.eos_token_id not in stop_ids and "eos_token" not in str(tokenizer.chat_template):
            for name in {"tokenizer_config.json", "special_tokens_map.json"} & set(files):
                edited[name] = {
                    **(edited.get(name) or source.read_json(name)),
                    "eos_token": tokenizer.convert_ids_to_tokens(new[0]),
                }
    for section in sections:
        if "return_dict" in section:
            section["return_dict"] = True  # as in training, see `return_outputs_by_name`
    return ModelFiles(sources, files, edited, raw, template, stops, new, _unnamed_class(source, tokenizer))


def _unnamed_class(source: Source, tokenizer: Any) -> Any:
    """Return the tokenizer's class if transformers chose it by the model's type or name, which an export may lack."""
    kind = type(tokenizer)
    if not kind.__module__.startswith("transformers."):
        return None
    named = str(source.read_json(_SETTINGS).get("tokenizer_class"))
    is_named = named.removesuffix("Fast") == kind.__name__ or getattr(transformers, named, None) is kind
    return None if is_named else kind


def _plain_tokenizer(folder: Path) -> Any:
    """Return the tokenizer that transformers loads from the folder, or None if that fails."""
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:
        return None


def _name_tokenizer_class(folder: Path, kind: Any) -> None:
    path = folder / _SETTINGS
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    # transformers 4 knows the generic class only under this name.
    name = "PreTrainedTokenizerFast" if kind is transformers.PreTrainedTokenizerFast else kind.__name__
    write_json(path, settings | {"tokenizer_class": name})


def typed(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """In the source's spelling."""

    def edit(section: dict[str, Any]) -> dict[str, Any]:
        return {key: dtype if key in ("torch_dtype", "dtype") else value for key, value in section.items()}

    parts = {
        name: edit(value) for name, value in config.items() if isinstance(value, dict) and name.endswith("_config")
    }
    return edit(config if config.keys() & {"torch_dtype", "dtype"} else config | {"dtype": dtype}) | parts


def untied(config: dict[str, Any]) -> dict[str, Any]:
    key = "tie_word_embeddings"
    sections = {name: value for name, value in config.items() if isinstance(value, dict) and key in value}
    return {**config, **{name: {**section, key: False} for name, section in sections.items()}, key: False}


def tokenizer_digests(source: Source, files: ModelFiles) -> dict[str, str]:
    """Return the digest of each file that comes from `model.tokenizer`. The base model's identity covers its own."""
    if source.words is None:
        return {}
    own = {name: path for name, path in files.files.items() if path.is_relative_to(source.words.folder)}
    return {name: file_sha256(path) for name, path in own.items()}


def tokenizer_changes(source: Source, files: ModelFiles, before: Mapping[str, str]) -> list[str]:
    """Return a clause that names the files of `model.tokenizer` whose digests differ from `before`, if any do."""
    if not (source.words and before):
        return []
    now = tokenizer_digests(source, files)
    # Offline, a hub model goes without the files that the cache lacks.
    names = before.keys() & now.keys() if source.words.revision else before.keys() | now.keys()
    edited = sorted(name for name in names if before.get(name) != now.get(name))
    return [f"model.tokenizer has changed ({join_names(edited)} in {source.words.name})"] if edited else []
