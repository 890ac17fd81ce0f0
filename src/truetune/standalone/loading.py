"""Loading with plain transformers and peft, also a model that does not fit in memory.

Whatever changes the loaded model here must also be in the code that export/usage.py prints for users.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor
from transformers.integrations import hub_kernels

from . import host

_USABLE_SHARE = 0.6  # of the free memory, for weights
_PART_ELEMENTS = 1 << 24


def placement(parameters: int, room: int | None, on_gpu: int | None, scratch: Path) -> dict[str, Any]:
    """One device if the model fits. Otherwise accelerate spreads it over the GPUs, the host and the disk.

    `room` limits the bytes of weights in the host's memory, and keeps them off the GPUs. `on_gpu` limits each GPU's.
    """
    rooms: dict[Any, int] = {}
    for gpu in range(torch.cuda.device_count() if room is None and torch.cuda.is_available() else 0):
        free = int(_USABLE_SHARE * torch.cuda.mem_get_info(gpu)[0])
        rooms[gpu] = free if on_gpu is None else min(free, on_gpu)
    rooms["cpu"] = int(_USABLE_SHARE * host.free_memory()) if room is None else room
    first = next(iter(rooms))
    if 4 * parameters < rooms[first]:
        return {"device_map": {"": first}}
    return {"device_map": "auto", "max_memory": rooms, "offload_folder": str(scratch / "offload")}


def input_device(model: Any) -> torch.device:
    """Return where a loaded model computes: on its first GPU, or on the CPU if no GPU had room for a layer."""
    hooks = [getattr(module, "_hf_hook", None) for module in model.modules()]
    places = [getattr(hook, "execution_device", None) for hook in hooks]
    devices = {torch.device(place) for place in places if place is not None}
    devices |= {parameter.device for parameter in model.parameters()}
    return min((device for device in devices if device.type == "cuda"), key=str, default=torch.device("cpu"))


def pretrained(name: Any, trust: bool, revision: str = "main", sees: bool = False, **options: Any) -> Any:
    """By default in fp32. A quantised model is dequantised, which on a GPU it would not be by itself."""
    # On a GPU transformers would replace layers with kernels from the hub. That runs downloaded code, or fails offline.
    options |= {"revision": revision, "trust_remote_code": trust, "use_kernels": False}
    config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust)
    if isinstance(settings := getattr(config, "quantization_config", None), dict):
        settings["dequantize"] = True
        options["config"] = config
    kind = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    with without_hub_kernels():
        loaded = kind.from_pretrained(name, **{"dtype": torch.float32} | options)
    keep_soft_cap(loaded[0] if options.get("output_loading_info") else loaded)
    return loaded


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Deny a kernel to a constructor that asks the hub for one whatever `use_kernels` says, as RWKV's does."""

    def refuse(name: str, *_: Any, **__: Any) -> None:
        raise FileNotFoundError(f"{name} is not fetched, since that would run downloaded code")

    own, hub_kernels.get_kernel = hub_kernels.get_kernel, refuse
    try:
        yield
    finally:
        hub_kernels.get_kernel = own


def keep_soft_cap(model: Any) -> None:
    """Use eager attention if the model caps its scores. transformers 5.17 chooses SDPA, which drops the cap."""
    if caps_attention(model.config):
        model.set_attn_implementation("eager")


def caps_attention(config: Any) -> bool:
    return getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None


@contextmanager
def without_bars() -> Iterator[None]:
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()


def load_processor(folder: Path, **options: Any) -> Any:
    """Some processors insist on one for videos, which needs torchvision. Images can do without."""
    try:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=False, **options)
    except Exception:
        files = [folder / f"{name}_config.json" for name in ("processor", "preprocessor", "tokenizer")]
        names = (json.loads(file.read_bytes()).get("processor_class") for file in files if file.exists())
        whole: Any = getattr(transformers, next(filter(None, names), ""), None)
        if transformers.ProcessorMixin not in getattr(whole, "__mro__", ()):
            raise
    kept = [name for name in whole.get_attributes() if "video" not in name]
    without: Any = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: kept)})
    return without.from_pretrained(folder, trust_remote_code=False, **options)


def stored_types(export: Path) -> dict[str, str]:
    files = [safe_open(path, "pt") for path in export.glob("model*.safetensors")]
    return {name: file.get_slice(name).get_dtype() for file in files for name in file.keys()}  # noqa: SIM118


def load(export: Path, trust: bool, sees: bool, where: dict[str, Any], out: Path) -> tuple[Any, dict[str, Any], Any]:
    """Return the model in fp32, how loading it went, and an adapter's config.

    While an adapter's base loads, a file in `out` names that.
    """
    options = {"output_loading_info": True, "sees": sees, **where}
    if not (export / "adapter_config.json").exists():
        whole = AutoConfig.from_pretrained(export, trust_remote_code=trust)  # the model may keep only a part of it
        model, info = pretrained(export, trust, **options)
        declared = whole.dtype if type(model.config) is type(whole) else whole.get_text_config().dtype or whole.dtype
        found = {
            "missing": sorted(info["missing_keys"]),
            "unbound": [],
            "type": declared and str(declared).removeprefix("torch."),
            "architectures": [whole.architectures, [type(model).__name__]],
        }
        return model.eval(), found, None

    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(export)
    (out / "base").write_text(str(config.base_model_name_or_path))
    model, info = pretrained(config.base_model_name_or_path, trust, config.revision or "main", **options)
    (out / "base").unlink()
    vars(model).pop("hf_device_map", None)  # or peft would place the weights anew, which fails for those on the disk
    adapted = PeftModel.from_pretrained(model, export, torch_device="cpu")  # or it reads a second copy onto the GPU
    stored = load_file(export / "adapter_model.safetensors")
    bound = {name.replace(".default.", "."): name for name, _ in adapted.named_parameters() if ".lora_" in name}
    if "max_memory" in where:
        _reach_offloaded(adapted, {name: stored[key] for key, name in bound.items() if key in stored})
    found = {
        "missing": sorted([*info["missing_keys"], *(bound.keys() - stored)]),
        "unbound": sorted(stored.keys() - bound - dict(adapted.named_parameters(remove_duplicate=False)).keys()),
        "type": None,
        "architectures": [model.config.architectures, [type(model).__name__]],
    }
    return adapted.get_base_model().eval(), found, config


def _reach_offloaded(model: Any, adapters: Mapping[str, torch.Tensor]) -> None:
    """peft leaves the adapter of an offloaded weight empty."""
    device = input_device(model)
    empty = {
        name: value.to(device, torch.float32) for name, value in adapters.items() if model.get_parameter(name).is_meta
    }
    model.load_state_dict(empty, strict=False, assign=True)


def fetch_early(model: Any) -> None:
    """accelerate fetches a weight when its own module is called, but models and peft also use those of others.

    So a block's weights come with the block, and the embedding, whose device some models ask for, with the model.
    """
    scopes = {block: list(block.modules())[1:] for block in _blocks(model)}
    with suppress(NotImplementedError):  # remote code may not name its embedding
        scopes[model] = [model.get_input_embeddings()]
    for scope, inner in scopes.items():
        if any(parameter.is_meta for module in inner for parameter in module.parameters()):
            add_hook_to_module(scope, Fetching(inner), append=True)


def _blocks(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in module.children():
        is_block = isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList)
        yield from [child] if is_block else _blocks(child)


class Fetching(ModelHook):  # type: ignore[misc]
    """Does the work of the hooks of `inner` modules around one that contains them."""

    def __init__(self, inner: Sequence[Any]) -> None:
        self._hooks = {module: module._hf_hook for module in inner if hasattr(module, "_hf_hook")}

    def pre_forward(self, module: torch.nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        for inner, hook in self._hooks.items():
            hook.pre_forward(inner)
            inner._hf_hook = ModelHook()
        return args, kwargs

    def post_forward(self, module: torch.nn.Module, output: Any) -> Any:
        for inner, hook in self._hooks.items():
            hook.post_forward(inner, None)
            inner._hf_hook = hook
        return output


class Rounding(ModelHook):  # type: ignore[misc]
    """Rounds those of a module's own weights, also when they have just been fetched from the disk."""

    def __init__(self, dtype: torch.dtype, names: Sequence[str]) -> None:
        self._dtype, self._names = dtype, names

    def pre_forward(self, module: torch.nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        for parameter in map(module.get_parameter, self._names):
            if not parameter.is_meta:
                values = torch.atleast_1d(parameter.data)
                for part in values.split(max(1, _PART_ELEMENTS * len(values) // max(1, values.numel()))):
                    part.copy_(part.to(self._dtype))  # in parts, since an embedding is too large for two more copies
        return args, kwargs
