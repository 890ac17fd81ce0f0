"""Which of a model's files an offline run can do without, given those that are in the cache.

`from_pretrained` asks only for what it reads, so the cache that it leaves says nothing of other files.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_WEIGHT_AND_INDEX_FILES = (*WEIGHT_FILES, *(f"{name}.index.json" for name in WEIGHT_FILES))
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "chat_template.json")
_NOT_FOR_TRAINING = ("video_preprocessor_config.json", "custom_generate/generate.py")
_IN_TOKENIZER_JSON = ("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt")


def is_optional(name: str, folder: Path, exists: bool) -> bool:
    """Return whether an offline run can do without the uncached file `name`, given the files in `folder`.

    `exists` means that the model is known to have the file. Otherwise nothing is known about it, and it is also
    optional if the cached files show that the model keeps that content elsewhere.
    """
    if name in _WEIGHT_AND_INDEX_FILES:
        return any((folder / other).is_file() for other in _WEIGHT_AND_INDEX_FILES)
    if name in _PROCESSOR_FILES:
        return "vision_config" not in _read_json(folder / "config.json")
    if name in _IN_TOKENIZER_JSON or name.endswith((".model", ".spm")):
        return (folder / "tokenizer.json").is_file()
    settings = _read_json(folder / "tokenizer_config.json")
    if name == "special_tokens_map.json":
        # transformers does not read it beside an added_tokens_decoder.
        return "added_tokens_decoder" in settings or (not exists and "eos_token" in settings)
    if name == "chat_template.jinja":
        # transformers saves a template in one of these places. Where a model has both, the file wins.
        return not exists and ("chat_template" in settings or (folder / "chat_template.json").is_file())
    return not exists and name in _NOT_FOR_TRAINING


def _read_json(path: Path) -> dict[str, Any]:
    """Return a file's JSON object, or an empty one if it is unreadable. A damaged file is refused where it is used."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}
