"""Refusing a tokenizer whose files are incomplete. transformers fills such gaps with empty defaults."""

import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from truetune.errors import BadInput

_ADVICE = "Copy the tokenizer's files there, or name a model that has them in model.tokenizer."
_PLACEHOLDERS = 4  # tokens that a class may put into a vocabulary that it makes up
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/=]+ \d+\r?\n")
_SENTENCEPIECE_PACKAGES = {"sentencepiece": "sentencepiece", "protobuf": "google.protobuf"}


def require_vocabulary(tokenizer: Any, origin: str, find_file: Callable[[str], Path | None]) -> None:
    """Refuse a tokenizer without a vocabulary or merges. `find_file` looks up a file of the model `origin`."""
    vocabulary = tokenizer.get_vocab().keys()
    added = tokenizer.added_tokens_decoder.values()
    special = {*tokenizer.all_special_tokens, *(token.content for token in added if token.special)}
    if find_file("tokenizer.json"):
        if not vocabulary - special:
            raise BadInput(
                f"The tokenizer of {origin} has no vocabulary: its tokenizer.json contains only special tokens. "
                f"{_ADVICE}"
            )
        return
    ordinary = vocabulary - special - {token.content for token in added}
    names = tokenizer.vocab_files_names
    missing = [name for name in dict.fromkeys(names.values()) if not find_file(name)]
    if missing and len(ordinary) <= _PLACEHOLDERS:
        raise BadInput(
            f"The tokenizer of {origin} has no vocabulary, so all text would be lost. "
            f"There is no {' and no '.join(missing)}. {_ADVICE}"
        )
    if names.get("merges_file") in missing and find_file(names.get("vocab_file", "vocab.json")):
        raise BadInput(
            f"The tokenizer of {origin} has no {names['merges_file']} and no tokenizer.json, so it would spell every "
            f"word letter by letter. {_ADVICE}"
        )


def why_unreadable(folder: Path) -> str | None:
    """Return why transformers found no vocabulary in `folder`, or None if its own message may be right.

    Whatever the cause, transformers advises installing tiktoken.
    """
    if (folder / "tokenizer.json").exists():
        return None
    models = sorted([*folder.glob("*.model"), *folder.glob("*.spm")])
    if not models:
        return f"it has no vocabulary that transformers can read, since there is no tokenizer.json. {_ADVICE}"
    for path in models:
        with path.open("rb") as content:
            if _TIKTOKEN_LINE.match(content.read(256)):
                continue
        if missing := [name for name, module in _SENTENCEPIECE_PACKAGES.items() if not _is_installed(module)]:
            return f"its {path.name} needs SentencePiece. Run `pip install {' '.join(missing)}`."
        return f"its {path.name} is not a valid SentencePiece model. Is the file complete?"
    return None


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # the package around it is missing too
        return False
