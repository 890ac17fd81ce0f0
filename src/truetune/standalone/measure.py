"""What is recorded of a model: its tensors, outputs, settings and tokenizer."""

import hashlib
import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch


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


def describe_image_inputs(inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    return {
        key: {"shape": list(value.shape), "sketch": sketch(value.float()).tolist()} for key, value in inputs.items()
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


def stop_ids(*holders: Any) -> list[int]:
    """The end-of-text tokens that configs or tokenizers name."""
    values = [getattr(holder, "eos_token_id", None) for holder in holders]
    return sorted({token for value in values for token in ([value] if isinstance(value, int) else value or ())})


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """16 fixed projections in fp64. The distance of two sketches estimates that of their tensors."""
    matrix = tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)

    def directions(size: int) -> torch.Tensor:
        places = torch.arange(1, size + 1, dtype=torch.float64, device=tensor.device)[:, None]
        return torch.cos(places**2 * places.new_tensor([2.0, 3.0, 5.0, 7.0]))

    columns = directions(matrix.shape[1])
    rows = torch.cat([part.double() @ columns for part in matrix.split(256)])
    return (directions(len(rows)).T @ rows).flatten().cpu()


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
def logits_at(model: Any, inputs: Sequence[Sequence[Any]], device: torch.device) -> torch.Tensor:
    """For each sample's tokens, positions and image inputs in turn: [positions, vocabulary]."""
    can_select = "logits_to_keep" in inspect.signature(type(model).forward).parameters
    found = []
    for input_ids, positions, images, *_ in inputs:
        options = {"logits_to_keep": positions.to(device)} if can_select else {}
        options |= {key: value.to(device) for key, value in images.items()}
        logits = model(input_ids=input_ids[None].to(device), use_cache=False, return_dict=True, **options).logits[0]
        found.append(logits if len(logits) == len(positions) else logits[positions])  # some ignore the option
    return torch.cat(found).float()
