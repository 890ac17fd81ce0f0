"""Copies of a model's code in the cache, as it is or with compatibility modules, and importing from them."""

import hashlib
import json
import re
import traceback
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from truetune.errors import one_line
from truetune.files.cache_home import cache_home
from truetune.files.durable import cache_entry
from truetune.model.loading.remote.files import NAMING_FILES, imported
from truetune.model.loading.source import Source

CONFIG, MODEL, TOKENIZER = "AutoConfig", "AutoModelForCausalLM", "AutoTokenizer"
COMPAT = {CONFIG: "configuration_compat", MODEL: "modeling_compat", TOKENIZER: "tokenization_compat"}
_SHIPPED = Path(__file__).with_name("shipped")


@dataclass(frozen=True)
class Staged:
    folder: Path
    files: dict[str, Path]  # the code, and the JSON files that name it

    def json(self, name: str) -> dict[str, Any]:
        return json.loads(self.files[name].read_bytes()) if name in self.files else {}

    def reference(self, kind: str) -> str | None:
        """Such as `modeling_x.XForCausalLM`. Of two tokenizers, the fast one."""
        named = self.json("tokenizer_config.json").get("auto_map") if kind == TOKENIZER else None
        named = named or self.json("config.json").get("auto_map") or {}
        found = named if isinstance(named, list) else named.get(kind)  # the oldest tokenizers have a bare list
        return next(filter(None, reversed(found)), None) if isinstance(found, list) else found

    def load(self, kind: str) -> Any:
        """The class, or None if no auto_map names one. Runs the code."""
        if (reference := self.reference(kind)) is None:
            return None
        # transformers copies the files to a cache of its own, where another rank may be reading them.
        with FileLock(self.folder.with_suffix(".lock")), warnings.catch_warnings(action="ignore"):
            return get_class_from_dynamic_module(reference, self.folder)

    def needs(self, kind: str) -> list[str]:
        """The files that importing that class may read."""
        wanted, found = [str(self.reference(kind)).partition(".")[0]], set()
        while wanted:
            if (name := f"{wanted.pop()}.py") in self.files and name not in found:
                found.add(name)
                wanted += imported(self.files[name])
        return sorted(found)


def as_it_is(source: Source, code: Mapping[str, Path]) -> Staged:
    """Code from other repositories is now beside the model's own."""
    contents = {name: path.read_bytes() for name, path in code.items()}
    for name in NAMING_FILES:
        if settings := source.read_json(name):
            contents[name] = _dump(_local(settings))
    return stage(contents)


def with_compat(old: Staged, kinds: list[str]) -> Staged:
    """Each of `kinds` is now a subclass of the same name, in a module of its own."""
    contents = {name: path.read_bytes() for name, path in old.files.items()}
    settings = {name: old.json(name) for name in ("config.json", "tokenizer_config.json") if name in old.files}
    modules = {kind: _free_name(COMPAT[kind], old) for kind in kinds}
    for kind, module in modules.items():
        contents[f"{module}.py"] = _module_text(old, kind, modules).encode()
        reference = str(old.reference(kind))
        new = f"{module}.{reference.partition('.')[2]}"
        for content in settings.values():
            named = content.get("auto_map") or {}
            if isinstance(pair := named if isinstance(named, list) else named.get(kind), list):
                pair[:] = [new if entry == reference else entry for entry in pair]
            elif pair:
                named[kind] = new
            if kind == MODEL and pair:  # the other kinds of model would load as wrongly as before
                for key in [key for key in named if key.startswith("AutoModel") and key != kind]:
                    if named.pop(key) == reference:
                        named[key] = new
    return stage(contents | {name: _dump(content) for name, content in settings.items()})


def where(error: BaseException, staged: Staged) -> str:
    """The error, with the last line of the model's own code that it passed."""
    frames = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    own = [
        f" ({path.name}, line {line})"
        for path, line in frames
        if path.name in staged.files and staged.folder.name in path.parts and "_compat" not in path.name
    ]
    return one_line(error) + "".join(own[-1:])


def _module_text(old: Staged, kind: str, modules: Mapping[str, str]) -> str:
    module, _, name = str(old.reference(kind)).partition(".")
    lines = ["# transformers copies only the files that are named in this form.", "if False:"]
    lines += [f"    from .{file.removesuffix('.py')} import __name__" for file in old.needs(kind)]
    lines += [f"from .{module} import {name} as Old"]
    if kind == TOKENIZER:
        head, bases, body = '"""Names all of the tokenizer\'s files."""\n', "Old", ["pass"]
    else:
        head, bases = (_SHIPPED / f"{COMPAT[kind]}.py").read_text(), "AsInVersion4, Old"
    if kind == CONFIG:
        body = [f"model_type = {old.json('config.json').get('model_type') or ''!r} or Old.model_type"]
        body += ["", "def __init__(self, *args, **kwargs):", "    super().__init__(*args, **kwargs)"]
    elif kind == MODEL:
        body = ["config_class = Config"] if CONFIG in modules else ["pass"]
        if CONFIG in modules:
            lines += [f"from .{modules[CONFIG]} import {str(old.reference(CONFIG)).partition('.')[2]} as Config"]
        lines += ["", "mend_old_classes(__package__)"]
    lines += ["", "", f"class {name}({bases}):", *(line and f"    {line}" for line in body)]
    return f"{head}\n\n" + "\n".join(lines) + "\n"


def _free_name(module: str, staged: Staged) -> str:
    return _free_name(f"{module}_", staged) if f"{module}.py" in staged.files else module


def _local(value: Any, is_in_map: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _local(inner, is_in_map or key == "auto_map") for key, inner in value.items()}
    if isinstance(value, list):
        return [_local(inner, is_in_map) for inner in value]
    return re.sub(".*--", "", value) if is_in_map and isinstance(value, str) else value


def _dump(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def stage(contents: Mapping[str, bytes]) -> Staged:
    """Write the files to a cache folder that is named after their content, unless they are there already."""
    digest = hashlib.sha256(repr(sorted(contents.items())).encode()).hexdigest()[:24]
    folder = cache_home() / "code" / f"model_{digest}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    files = {name: folder / name for name in contents}
    with FileLock(folder.with_suffix(".lock")):
        if not all(path.is_file() and path.read_bytes() == contents[name] for name, path in files.items()):
            with cache_entry(folder) as draft:
                for name, content in contents.items():
                    (draft / name).parent.mkdir(exist_ok=True)
                    (draft / name).write_bytes(content)
    return Staged(folder, files)
