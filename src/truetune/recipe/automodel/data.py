"""`dataset`, each `validation_dataset`, and the tokenizer."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truetune.recipe.automodel import reasons
from truetune.recipe.automodel.ledger import Keys
from truetune.recipe.automodel.model import NAME
from truetune.recipe.automodel.targets import kind_of

VALIDATION = "validation_dataset"
_FILE = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|parquet|arrow|feather)(\.gz)?", re.IGNORECASE)
_TRUNCATION = dict.fromkeys((True, "longest_first", "only_first"), True) | {False: False, "do_not_truncate": False}
_ANSWERS = (
    "Unlike Automodel, truetune does not mask the first answer token where it would merge with the prompt's space, and "
    "it trains the end token."
)
_REPLIES = "Each reply is trained from its first token to its end token, after the prompt that inference would give it."
_OF_ALL_SOURCES = {"chat_template": "chat template", "train_on": "choice of targets"}


@dataclass
class _Dataset:
    source: dict[str, Any]  # as our data.train takes it
    options: dict[str, Any] = field(default_factory=dict)  # keys of our data section
    cut: int | None = None  # the length to which samples are truncated


def translate_data(top: Keys, pack: int) -> bool:
    """Whether there is validation data. `pack` is a pack's tokens, or 0."""
    keys = top.section("dataset")
    _tokenizer(keys.section("tokenizer"))
    train, sets = _dataset(keys), {}
    for name in (name for name in top.unread() if name.startswith(VALIDATION)):
        own = top.section(name)
        own.ignore(reasons.UNREAD, "tokenizer")
        if own and (found := _dataset(own)) and train:
            if (label := re.sub(r"[^\w.-]", "_", name.removeprefix(VALIDATION).lstrip("_-.")) or "default") in sets:
                top.refuse(name, f"is a second validation set called {label}")
            sets[label] = found.source
            _compare(own, found, train)
    if train is None:
        return False

    keys.put("data.train", train.source, "_target_")
    named = [{"name": name, **source} for name, source in sets.items()]
    top.put("data.validation", sets["default"] if list(sets) == ["default"] else named or None, VALIDATION)
    for key, value in train.options.items():
        keys.put(f"data.{key}", value, key)
    # Their samples lose the last token before they are packed.
    if train.cut and not (pack and train.cut > pack + 1):
        keys.put("data.max_length", train.cut, "seq_length")
        keys.put("data.overlong", "truncate", "truncation")
        keys.put("data.invalid", train.options.get("invalid") or "drop_empty", "truncation")
    elif pack:
        top.put("data.max_length", pack, "packed_sequence.packed_sequence_size")
        top.put("data.overlong", "drop", "packed_sequence.packed_sequence_size")
    return bool(sets)


def _compare(keys: Keys, found: _Dataset, train: _Dataset) -> None:
    """These keys of ours hold for all sources."""
    for key, what in _OF_ALL_SOURCES.items():
        own, shared = found.options.get(key), train.options.get(key)
        is_inherited = key == "chat_template" and own is None and shared != "none"  # the tokenizer is the same object
        if own != shared and not is_inherited:
            keys.refuse("_target_", f"needs another {what} than the training data, and a run has one")
    if (wanted := found.options.get("invalid")) and train.options.get("invalid") not in ("drop", wanted):
        train.options["invalid"] = wanted
        keys.ledger.differ(f"{keys.name} skips some faulty rows, so the training data does too. They are reported.")
    if found.cut != train.cut:
        keys.ledger.differ(f"{keys.name} gets the length limit of the training data.")


def _tokenizer(keys: Keys) -> None:
    if keys and kind_of(keys, "tokenizer"):
        if (name := keys.take(NAME, str)) != keys.ledger.values.get("model.name"):
            keys.put("model.tokenizer", name, NAME)
        keys.require_off("add_bos_token", "a start token that the tokenizer does not add by itself")
        keys.require_off("truncation_side", "cutting samples at their beginning", "right")
        keys.ignore("model.trust_remote_code decides", "trust_remote_code")
        keys.ignore("the end token is always trained", "add_eos_token")
        keys.ignore(reasons.BATCHING, "padding_side", "use_fast")


def _dataset(keys: Keys) -> _Dataset | None:
    if (kind := kind_of(keys, *_READERS, is_required=True)) is None:
        return None
    found = _READERS[kind](keys)
    found.source = {key: value for key, value in found.source.items() if value is not None}
    if kind != "hellaswag":
        keys.ignore(reasons.BATCHING, "padding")
        if keys.choice("truncation", _TRUNCATION, False):
            found.cut = keys.count("seq_length", least=2)
        else:
            keys.ignore("without truncation it cuts nothing", "seq_length")
    return found if found.source.get("path") else None


def _squad(keys: Keys) -> _Dataset:
    keys.ignore(reasons.UNREAD, "fp8")
    keys.ledger.differ(_ANSWERS)
    text = {"columns": {"completion": "answers"}, "prompt_template": "Context: {context} Question: {question} Answer: "}
    source = _source(keys, "dataset_name", "limit_dataset_samples", default="rajpurkar/squad")
    return _Dataset(source | text, {"chat_template": keys.take("chat_template", str)})


def _hellaswag(keys: Keys) -> _Dataset:
    keys.ledger.differ("Unlike Automodel, truetune trains the end token after each HellaSwag ending.")
    if keys.take("pad_to_max_length", bool, True) and "train.pack_tokens" in keys.ledger.values:
        keys.ledger.differ("HellaSwag rows are not padded before packing, so a pack holds more of them.")
    keys.ignore(reasons.BATCHING, "pad_to_max_length")
    keys.ignore(reasons.UNREAD, "trust_remote_code")
    return _Dataset(_source(keys, "path_or_dataset", "num_samples_limit") | {"tokenise_apart": True})


def _column_mapped(keys: Keys) -> _Dataset:
    mapping = keys.section("column_mapping")
    context, question, answer = (mapping.take(role, str) for role in ("context", "question", "answer"))
    has_template = keys.take("use_hf_chat_template", bool, False)
    if not answer or not (question or (context and not has_template)):
        keys.refuse("column_mapping", f"needs answer and question{'' if has_template else ' or context'}")
    source = _source(keys, "path_or_dataset_id", "limit_dataset_samples") | {"subset": keys.take("name", str)}
    options = {"train_on": None if keys.take("answer_only_loss_mask", bool, True) else "all", "invalid": "drop_empty"}
    keys.ledger.differ(_REPLIES if has_template else _ANSWERS)
    if has_template:
        columns = {"prompt": question, "completion": answer} | ({"system": context} if context else {})
        return _Dataset(source | {"columns": columns, "system_prompt": ""}, options)
    prompt = "".join(f"{{{column}}} " for column in (context, question) if column)
    text = {"columns": {"completion": answer}, "prompt_template": prompt}
    return _Dataset(source | text, options | {"chat_template": "none"})


def _chat(keys: Keys) -> _Dataset:
    source = _source(keys, "path_or_dataset_id", None) | {"subset": keys.take("name", str)}
    if not _is_file(source["path"]):
        source["shuffle_seed"] = keys.count("shuffle_seed", least=0)
    elif str(source["path"]).lower().endswith(".parquet") and keys.take("shuffle_seed") is not None:
        keys.refuse("shuffle_seed", "needs a data set. Name the folder of the Parquet file")
    else:
        keys.ignore(reasons.UNREAD, "shuffle_seed")
    keys.ledger.differ(_REPLIES)
    keys.require_off("mask_reasoning_content", "reasoning that is seen but not trained")
    keys.require_off("unshifted", "targets that are not the next token")
    keys.ignore(reasons.UNREAD, "start_of_turn_token")
    options = {
        "chat_template": keys.take("chat_template", str),
        "train_on": "last" if keys.take("mask_history", bool) else None,
        "invalid": "drop" if keys.take("skip_invalid_samples", bool) else None,
    }
    return _Dataset(source, options)


def _agent_chat(keys: Keys) -> _Dataset:
    if keys.take("path") is not None and keys.take("dataset_name") is not None:
        keys.refuse("path", "and dataset_name are both set")
    keys.ledger.differ(_REPLIES)
    keys.require_off("mask_reasoning_content", "reasoning that is seen but not trained")
    keys.require_off("drop_history_reasoning_content", "removing reasoning that the chat template would keep")
    keys.require_off("truncate_history", "cutting chats at their beginning")
    source = _source(keys, "path" if keys.take("dataset_name") is None else "dataset_name", "limit_dataset_samples")
    return _Dataset(source, {"train_on": "last" if keys.take("train_on_last_turn_only", bool) else None})


def _source(keys: Keys, path_key: str, limit_key: str | None, default: str | None = None) -> dict[str, Any]:
    """A file has no splits, so one file may stand in for any data set."""
    paths = keys.texts(path_key) or ([default] if default else [])
    if not paths:
        keys.refuse(path_key, "is required")
    path = paths[0] if len(paths) == 1 else paths
    split, limit = keys.take("split", str, "train"), keys.count(limit_key) if limit_key else None
    if "[" in split and limit_key and path_key == "dataset_name":
        keys.ignore(reasons.UNREAD, limit_key)
        limit = None
    if not _is_file(path):
        return {"path": path, "split": split, "limit": limit}
    if "[" not in split or (path_key.endswith(("_id", "path")) and not str(path).lower().endswith(".parquet")):
        keys.ignore("a file has no splits", "split")
    elif first := re.fullmatch(r"\w+\[0?:([1-9]\d{0,8})\]", split):
        limit = min(int(first[1]), limit or int(first[1]))
    else:
        keys.refuse("split", f"is {split}, but of a file only the first rows can be taken. Name its folder")
    return {"path": path, "limit": limit}


def _is_file(path: Any) -> bool:
    if isinstance(path, list):
        return True
    try:
        return bool(_FILE.fullmatch(path)) and not Path(path).is_dir()
    except (OSError, ValueError):
        return True


_READERS: dict[str, Callable[[Keys], _Dataset]] = {
    "squad": _squad,
    "hellaswag": _hellaswag,
    "columns": _column_mapped,
    "chat": _chat,
    "agent": _agent_chat,
}
