"""Loads an export as any user would, and reports what it finds. It judges nothing.

Run as a script in a fresh process: `python stranger.py EXPORT PROBES OUT [BYTES]`, where BYTES limits the weights held
in memory. It never imports truetune. The trainer imports the measuring functions from here, so that both sides are
measured alike.
"""

import hashlib
import inspect
import json
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.utils import align_module_device
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

CLOSE_CALL = 1e-4  # of the largest score
MAX_CLOSE_CALLS = 4096


def describe_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    """A digest of the values, whatever type holds them, and what tells rounding from other changes."""
    values = tensor.detach().to("cpu", torch.float32).contiguous().view(-1)
    some = values[:: max(1, len(values) // 4096)]
    holders = (name for name in ("bfloat16", "float16") if some.to(getattr(torch, name)).float().equal(some))
    return {
        "digest": hashlib.sha256(values.numpy().data).hexdigest()[:16],
        "type": next(holders, "float32"),
        "sketch": sketch(some[None])[:4].tolist(),
    }


def describe_logits(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Log-probabilities [positions, k + 1] in fp64: of `tokens` [positions, k], and of all others together."""
    everything = logits.cpu().double().log_softmax(-1)
    rest = everything.scatter(1, tokens, -torch.inf).logsumexp(-1, keepdim=True)
    return torch.cat([everything.gather(1, tokens), rest], 1)


def describe_tokenizer(tokenizer: Any, texts: list[str]) -> dict[str, Any]:
    vocabulary = json.dumps(sorted(tokenizer.get_vocab().items()))
    return {
        "vocabulary": hashlib.sha256(vocabulary.encode()).hexdigest()[:16],
        "encodings": [list(tokenizer(text)["input_ids"]) for text in texts],
        "text": tokenizer.chat_template,
        "special tokens": {
            name: token for name, token in tokenizer.special_tokens_map.items() if name in str(tokenizer.chat_template)
        },
    }


def describe_settings(settings: Mapping[Any, Any], prefix: str = "") -> dict[str, str]:
    """A config by dotted keys, with each value as JSON."""
    found: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            found |= describe_settings(value, f"{prefix}{key}.")
        elif key != "_name_or_path":
            found[f"{prefix}{key}"] = json.dumps(sorted(value) if isinstance(value, set) else value, default=str)
    return found


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """16 fixed projections in fp64. The distance of two sketches estimates that of their tensors."""
    matrix = tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)

    def directions(size: int) -> torch.Tensor:
        places = torch.arange(1, size + 1, dtype=torch.float64, device=tensor.device)[:, None]
        return torch.cos(places**2 * places.new_tensor([2.0, 3.0, 5.0, 7.0]))

    columns = directions(matrix.shape[1])
    rows = torch.cat([part.double() @ columns for part in matrix.split(256)])
    return (directions(len(rows)).T @ rows).flatten().cpu()


class CloseCalls(TorchFunctionMode):
    """Breaks near-ties in `topk` as another pass did, or records how this one breaks them.

    Where two experts score alike, rounding picks one, and the logits move far more than rounding explains. Calls are
    matched by their scores, so packing does not matter. A choice that is not close is never touched.
    """

    def __init__(self, recorded: Sequence[Any] | None = None) -> None:
        super().__init__()
        self.seen: list[Any] = []  # the contenders in ascending order, the score at the cut, and the loser
        self._recorded: dict[tuple[int, ...], list[tuple[float, int]]] = {}
        for contenders, score, loser in recorded or ():
            self._recorded.setdefault(tuple(contenders), []).append((score, loser))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        call = dict(zip(("input", "k", "dim", "largest"), args, strict=False)) | (kwargs or {})
        scores, k = call["input"], call["k"]
        is_routing = call.get("largest", True) and call.get("dim", -1) in (-1, scores.ndim - 1)
        if not (is_routing and scores.dtype == torch.float32 and 0 < k < scores.shape[-1]):
            return result
        best, contenders = scores.detach().reshape(-1, scores.shape[-1]).topk(k + 1)
        margin, chosen = CLOSE_CALL * best.abs().amax(-1), result.indices.reshape(-1, k).clone()
        for row in (best[:, -2] - best[:, -1] < margin).nonzero()[:MAX_CLOSE_CALLS, 0].tolist():
            ranked, score = contenders[row].tolist(), best[row, -1].item()
            earlier = [(abs(score - at), loser) for at, loser in self._recorded.get(tuple(sorted(ranked)), ())]
            if earlier and min(earlier)[0] < margin[row] and min(earlier)[1] in ranked[-2:]:
                chosen[row] = chosen.new_tensor([expert for expert in ranked if expert != min(earlier)[1]])
            if len(self.seen) < MAX_CLOSE_CALLS:
                self.seen.append([sorted(ranked), score, (set(ranked) - set(chosen[row].tolist()) or {-1}).pop()])
        indices = chosen.view_as(result.indices)
        return result if indices.equal(result.indices) else type(result)((scores.gather(-1, indices), indices))


@contextmanager
def watched(model: torch.nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Collects a sketch of each module's output, in the order in which they finish."""
    sketches: dict[str, torch.Tensor] = {}

    def note(name: str, module: torch.nn.Module, args: Any, output: Any) -> None:
        parts = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else [output]
        tensors = [part for part in parts if isinstance(part, torch.Tensor) and part.is_floating_point()]
        if tensors and tensors[0].numel():
            sketches[name] = sketches.get(name, 0) + sketch(tensors[0])

    with ExitStack() as stack:
        for name, module in model.named_modules():
            stack.enter_context(module.register_forward_hook(partial(note, name)))
        yield sketches


@torch.no_grad()
def logits_at(model: Any, inputs: Sequence[tuple[torch.Tensor, torch.Tensor]], device: torch.device) -> torch.Tensor:
    """For each sample's tokens and positions in turn: [positions, vocabulary]."""
    can_select = "logits_to_keep" in inspect.signature(type(model).forward).parameters
    found = []
    for input_ids, positions in inputs:
        options = {"logits_to_keep": positions.to(device)} if can_select else {}
        logits = model(input_ids=input_ids[None].to(device), use_cache=False, **options).logits[0]
        found.append(logits if len(logits) == len(positions) else logits[positions])  # some ignore the option
    return torch.cat(found).float()


def placement(parameters: int, room: int | None, scratch: Path) -> dict[str, Any]:
    """One device if the model fits. Otherwise accelerate spreads it over the GPUs, the host and the disk."""
    if room is None:
        gpus = range(torch.cuda.device_count())
        rooms: dict[Any, int] = {gpu: int(0.6 * torch.cuda.mem_get_info(gpu)[0]) for gpu in gpus}
        rooms["cpu"] = int(0.6 * psutil.virtual_memory().available)
    else:
        rooms = {"cpu": room}
    if 4 * parameters < rooms[first := next(iter(rooms))]:
        return {"device_map": {"": first}}
    return {"device_map": "auto", "max_memory": rooms, "offload_folder": str(scratch / "offload")}


def load(export: Path, where: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model in fp32, and how loading it went."""
    options = {"dtype": torch.float32, "output_loading_info": True, "trust_remote_code": False, **where}
    if not (export / "adapter_config.json").exists():
        declared = AutoConfig.from_pretrained(export, trust_remote_code=False).dtype
        model, info = AutoModelForCausalLM.from_pretrained(export, **options)
        declared = declared and str(declared).removeprefix("torch.")
        return model.eval(), {"missing": sorted(info["missing_keys"]), "unbound": [], "type": declared, "adapter": {}}

    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(export)
    model, info = AutoModelForCausalLM.from_pretrained(
        config.base_model_name_or_path, revision=config.revision or "main", **options
    )
    vars(model).pop("hf_device_map", None)  # or peft would place the weights anew, which fails for those on the disk
    adapted, stored = PeftModel.from_pretrained(model, export), load_file(export / "adapter_model.safetensors")
    bound = {name.replace(".default.", "."): name for name, _ in adapted.named_parameters() if ".lora_" in name}
    if "max_memory" in where:
        _reach_offloaded(adapted, {name: stored[key] for key, name in bound.items() if key in stored}, where)
    return adapted.get_base_model().eval(), {
        "missing": sorted([*info["missing_keys"], *(bound.keys() - stored)]),
        "unbound": sorted(stored.keys() - bound),
        "type": None,
        "adapter": describe_settings(config.to_dict()),
    }


def _reach_offloaded(model: Any, adapters: Mapping[str, torch.Tensor], where: dict[str, Any]) -> None:
    """peft leaves the adapter of an offloaded weight empty. And it updates experts before they are fetched."""
    device = torch.device(next(iter(where["max_memory"])))
    empty = {
        name: value.to(device, torch.float32) for name, value in adapters.items() if model.get_parameter(name).is_meta
    }
    model.load_state_dict(empty, strict=False, assign=True)
    for module in model.modules():  # the outermost of several adapters on one module comes first
        if hasattr(module, "parameter_name") and getattr(inner := module.get_base_layer(), "_hf_hook", None):
            add_hook_to_module(module, Fetching(inner))


class Fetching(ModelHook):  # type: ignore[misc]
    """Does the work of the hook of an `inner` module around the module that wraps it."""

    def __init__(self, inner: Any) -> None:
        self._inner, self._hook = inner, inner._hf_hook

    def pre_forward(self, module: torch.nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self._hook, self._inner._hf_hook = self._inner._hf_hook, ModelHook()
        return self._hook.pre_forward(self._inner, *args, **kwargs)

    def post_forward(self, module: torch.nn.Module, output: Any) -> Any:
        self._inner._hf_hook = self._hook
        return self._hook.post_forward(self._inner, output)


class Rounding(ModelHook):  # type: ignore[misc]
    """Rounds a module's own weights, also those that have just been fetched from the disk."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def pre_forward(self, module: torch.nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        for parameter in module.parameters(recurse=False):
            if not parameter.is_meta:
                parameter.data = parameter.data.to(self._dtype).to(parameter.dtype)
        return args, kwargs


def describe_model(model: Any, base_dtype: str | None) -> dict[str, Any]:
    """Also rounds the weights under an adapter to `base_dtype`, as they were in training."""
    found: dict[str, Any] = {"tensors": {}, "buffers": {}}
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(_plain(name))
    for prefix, module in model.named_modules(remove_duplicate=False):
        rounding = base_dtype and ".lora_" not in prefix and Rounding(getattr(torch, base_dtype))
        with align_module_device(module):
            if rounding:
                rounding.pre_forward(module)
            kinds: dict[str, Callable[..., Any]] = {"tensors": module.named_parameters, "buffers": module.named_buffers}
            for kind, named in kinds.items():
                own = named(prefix, recurse=False, remove_duplicate=False)
                found[kind] |= {_plain(name): describe_tensor(tensor) for name, tensor in own}
        if rounding and any(parameter.is_meta for parameter in module.parameters(recurse=False)):
            add_hook_to_module(module, rounding, append=True)
    return found | {"ties": [group for group in names.values() if len(group) > 1]}


def _plain(name: str) -> str:
    return name.replace(".default.weight", ".weight") if ".lora_" in name else name.replace(".base_layer", "")


def main(export: Path, probes: Path, out: Path, room: int | None = None) -> None:
    request = json.loads((probes / "probes.json").read_text())
    stored = load_file(probes / "probes.safetensors")
    inputs = [(stored[f"input_ids.{number}"], stored[f"positions.{number}"]) for number in range(request["samples"])]
    torch.backends.cudnn.allow_tf32 = False
    where = placement(request["parameters"], room, out)
    model, found = load(export, where)
    found |= describe_model(model, request["base_dtype"])
    device = torch.device("cuda" if torch.cuda.is_available() and room is None else "cpu")
    with watched(model) as sketches, CloseCalls(request["close_calls"]):
        logits = logits_at(model, inputs, device)
    if logits.shape[-1] == request["vocabulary"]:
        save_file({"log_probabilities": describe_logits(logits, stored["tokens"])}, out / "found.safetensors")

    has_own = (export / "generation_config.json").exists()
    stops = getattr(GenerationConfig.from_pretrained(export) if has_own else model.config, "eos_token_id", None)
    found |= {
        "modules": {name: value.tolist() for name, value in sketches.items()},
        "config": describe_settings(model.config.to_dict()),
        "transformers": transformers.__version__,
        "stop_ids": [stops] if isinstance(stops, int) else stops or [],
        "tokenizer": None,
    }
    if request["tokenizer"]:
        tokenizer = AutoTokenizer.from_pretrained(export, trust_remote_code=False)
        found["tokenizer"] = describe_tokenizer(tokenizer, request["texts"])
    (out / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    sys.modules["truetune"] = None  # type: ignore[assignment]  # any import of it now fails
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), *map(int, sys.argv[4:]))
