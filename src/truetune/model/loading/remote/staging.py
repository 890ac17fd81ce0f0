"""Copying a model's remote code to the cache, with or without compatibility modules, and importing it from there."""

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
from truetune.model.loading.remote.files import AUTO_MAP_FILES, imported_modules
from truetune.model.loading.source import Source

# The auto classes whose entries in an auto_map are used.
CONFIG = "AutoConfig"
MODEL = "AutoModelForCausalLM"
TOKENIZER = "AutoTokenizer"
COMPAT = {CONFIG: "configuration_compat", MODEL: "modeling_compat", TOKENIZER: "tokenization_compat"}
_SHIPPED = Path(__file__).with_name("shipped")


@dataclass(frozen=True)
class Staged:
    """A cache folder with copies of some of a model's files."""

    folder: Path
    files: dict[str, Path]  # the code, and the JSON files that name it

    def json(self, name: str) -> dict[str, Any]:
        """Return the content of a staged JSON file, or an empty object if there is no such file."""
        return json.loads(self.files[name].read_bytes()) if name in self.files else {}

    def reference(self, auto_class: str) -> str | None:
        """Return an auto class's entry, such as `modeling_x.XForCausalLM`. Of two tokenizers, use the fast one."""
        auto_map = self.json("tokenizer_config.json").get("auto_map") if auto_class == TOKENIZER else None
        if not auto_map:
            auto_map = self.json("config.json").get("auto_map") or {}
        entry = _entry(auto_map, auto_class)
        if isinstance(entry, list):  # [slow, fast], either of which may be null
            return next(filter(None, reversed(entry)), None)
        return entry

    def load(self, auto_class: str) -> Any:
        """Import and return the class for an auto class, or None if no auto_map names one. This runs the code."""
        reference = self.reference(auto_class)
        if reference is None:
            return None
        # transformers copies the files to a cache of its own, where another rank may be reading them.
        with FileLock(self.folder.with_suffix(".lock")), warnings.catch_warnings(action="ignore"):
            return get_class_from_dynamic_module(reference, self.folder)

    def needs(self, auto_class: str) -> list[str]:
        """Return the names of the staged files that importing the class for an auto class may read."""
        pending = [str(self.reference(auto_class)).partition(".")[0]]
        needed = set()
        while pending:
            name = f"{pending.pop()}.py"
            if name in self.files and name not in needed:
                needed.add(name)
                pending += imported_modules(self.files[name])
        return sorted(needed)


def stage_original(source: Source, code: Mapping[str, Path]) -> Staged:
    """Stage the unmodified code. Modules from other repositories go beside the model's own, and count as its own."""
    contents = {name: path.read_bytes() for name, path in code.items()}
    for name in AUTO_MAP_FILES:
        if settings := source.read_json(name):
            contents[name] = _dump(_without_repositories(settings))
    return stage(contents)


def with_compat(original: Staged, auto_classes: list[str]) -> Staged:
    """Stage the code with a compatibility module for each of `auto_classes`, and point the auto_maps at those.

    Each module defines a subclass of the original class, with the same name.
    """
    contents = {name: path.read_bytes() for name, path in original.files.items()}
    settings = {
        name: original.json(name) for name in ("config.json", "tokenizer_config.json") if name in original.files
    }
    modules = {auto_class: _unused_module_name(COMPAT[auto_class], original) for auto_class in auto_classes}
    for auto_class, module in modules.items():
        contents[f"{module}.py"] = _module_text(original, auto_class, modules).encode()
        reference = str(original.reference(auto_class))
        replacement = f"{module}.{reference.partition('.')[2]}"
        for content in settings.values():
            _redirect(content.get("auto_map") or {}, auto_class, reference, replacement)
    return stage(contents | {name: _dump(content) for name, content in settings.items()})


def _entry(auto_map: Any, auto_class: str) -> Any:
    """Return an auto class's entry in an auto_map. The oldest tokenizers have a bare list in place of the map."""
    return auto_map if isinstance(auto_map, list) else auto_map.get(auto_class)


def _redirect(auto_map: Any, auto_class: str, reference: str, replacement: str) -> None:
    """Point an auto class at `replacement` instead of `reference`, in place."""
    entry = _entry(auto_map, auto_class)
    if not entry:
        return
    if isinstance(entry, list):
        entry[:] = [replacement if item == reference else item for item in entry]
    else:
        auto_map[auto_class] = replacement
    if auto_class == MODEL:
        # Other AutoModel classes would load as wrongly as before, so they are redirected too, or else removed.
        others = [key for key in auto_map if key.startswith("AutoModel") and key != auto_class]
        for key in others:
            if auto_map.pop(key) == reference:
                auto_map[key] = replacement


def describe_error(error: BaseException, staged: Staged) -> str:
    """Return an error in one line, with the innermost line of the model's own code in its traceback."""
    frames = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    locations = [
        f" ({path.name}, line {line})"
        for path, line in frames
        if path.name in staged.files and staged.folder.name in path.parts and "_compat" not in path.name
    ]
    return one_line(error) + "".join(locations[-1:])


def _module_text(original: Staged, auto_class: str, modules: Mapping[str, str]) -> str:
    """Return the source of an auto class's compatibility module. `modules` names all that are being added."""
    module, _, name = str(original.reference(auto_class)).partition(".")
    lines = ["# transformers copies only the files that are named in this form.", "if False:"]
    lines += [f"    from .{file.removesuffix('.py')} import __name__" for file in original.needs(auto_class)]
    lines += [f"from .{module} import {name} as Old"]
    if auto_class == TOKENIZER:
        head = '"""Names all of the tokenizer\'s files."""\n'
        bases = "Old"
    else:
        head = (_SHIPPED / f"{COMPAT[auto_class]}.py").read_text()
        bases = "AsInVersion4, Old"

    body = ["    pass"]
    if auto_class == CONFIG:
        model_type = original.json("config.json").get("model_type") or ""
        body = [
            f"    model_type = {model_type!r} or Old.model_type",
            "",
            "    def __init__(self, *args, **kwargs):",
            "        super().__init__(*args, **kwargs)",
        ]
    elif auto_class == MODEL:
        if CONFIG in modules:
            config_class = str(original.reference(CONFIG)).partition(".")[2]
            lines += [f"from .{modules[CONFIG]} import {config_class} as Config"]
            body = ["    config_class = Config"]
        lines += ["", "mend_old_classes(__package__)"]
    lines += ["", "", f"class {name}({bases}):", *body]
    return f"{head}\n\n" + "\n".join(lines) + "\n"


def _unused_module_name(module: str, staged: Staged) -> str:
    return _unused_module_name(f"{module}_", staged) if f"{module}.py" in staged.files else module


def _without_repositories(value: Any, is_in_map: bool = False) -> Any:
    """Return a JSON value without the `repository--` prefixes in its auto_maps."""
    if isinstance(value, dict):
        return {key: _without_repositories(inner, is_in_map or key == "auto_map") for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_repositories(inner, is_in_map) for inner in value]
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
