"""Loads an export as any user would, and reports what it finds. It judges nothing.

Run as a script in a fresh process: `python stranger.py EXPORT PROBES OUT`. It never imports truetune. The trainer
imports the `describe_` functions from here, so that both sides are measured alike.
"""

import hashlib
import inspect
import json
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig


def describe_tensor(tensor: torch.Tensor) -> str:
    """A digest of the values, whatever type holds them."""
    values = tensor.detach().to("cpu", torch.float32).contiguous()
    return hashlib.sha256(values.numpy().reshape(-1).data).hexdigest()[:16]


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


def load(export: Path, base_dtype: str | None, device: str) -> tuple[Any, list[str]]:
    """The model in fp32, and what went wrong in loading it."""
    options = {"dtype": torch.float32, "device_map": device, "output_loading_info": True, "trust_remote_code": False}
    adapter_config = export / "adapter_config.json"
    adapter = json.loads(adapter_config.read_text()) if adapter_config.exists() else None
    if adapter:
        name, revision = adapter["base_model_name_or_path"], adapter.get("revision") or "main"
        model, info = AutoModelForCausalLM.from_pretrained(name, revision=revision, **options)
    else:
        model, info = AutoModelForCausalLM.from_pretrained(export, **options)
    problems = [f"{key} is missing" for key in sorted(info["missing_keys"])]
    if adapter:
        from peft import PeftModel, get_peft_model_state_dict

        if base_dtype:  # the adapter was trained on a base of that precision
            for parameter in model.parameters():
                parameter.data.copy_(parameter.data.to(getattr(torch, base_dtype)))
        model = PeftModel.from_pretrained(model, export)
        bound = set(get_peft_model_state_dict(model, save_embedding_layers=False))
        stored = set(load_file(export / "adapter_model.safetensors"))
        problems += [f"{key} is missing" for key in sorted(bound - stored)]
        problems += [f"{key} binds to no layer" for key in sorted(stored - bound)]
        model = model.get_base_model()
    return model.eval(), problems


@torch.no_grad()
def logits_at(model: Any, input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    can_select = "logits_to_keep" in inspect.signature(model.forward).parameters
    options = {"logits_to_keep": positions.to(model.device)} if can_select else {}
    logits = model(input_ids=input_ids[None].to(model.device), use_cache=False, **options).logits[0]
    return logits if len(logits) == len(positions) else logits[positions]  # some models take the option and ignore it


def main(export: Path, probes: Path, out: Path) -> None:
    request = json.loads((probes / "probes.json").read_text())
    inputs = load_file(probes / "probes.safetensors")
    torch.backends.cudnn.allow_tf32 = False
    fits = torch.cuda.is_available() and 4 * request["parameters"] < 0.7 * torch.cuda.mem_get_info()[0]
    model, problems = load(export, request["base_dtype"], "cuda" if fits else "cpu")
    logits = [
        logits_at(model, inputs[f"input_ids.{number}"], inputs[f"positions.{number}"])
        for number in range(request["samples"])
    ]
    save_file({"log_probabilities": describe_logits(torch.cat(logits), inputs["tokens"])}, out / "found.safetensors")
    has_own = (export / "generation_config.json").exists()
    stops = getattr(GenerationConfig.from_pretrained(export) if has_own else model.config, "eos_token_id", None)
    found = {
        "problems": problems,
        "tensors": {
            name.replace(".base_layer.", ".").replace(".default.weight", ".weight"): describe_tensor(parameter)
            for name, parameter in model.named_parameters(remove_duplicate=False)
        },
        "stop_ids": [stops] if isinstance(stops, int) else stops or [],
        "tokenizer": request["tokenizer"]
        and describe_tokenizer(AutoTokenizer.from_pretrained(export, trust_remote_code=False), request["texts"]),
    }
    (out / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    sys.modules["truetune"] = None  # type: ignore[assignment]  # any import of it now fails
    warnings.simplefilter("ignore")
    main(*map(Path, sys.argv[1:]))
