"""The reference: transformers, one sample at a time. It shares no code with truetune."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def load(folder, adapters=None, rank=4, device="cpu"):
    """`adapters` gives LoRA's values by names such as `model.layers.0.mlp.up_proj.lora_A.weight`."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if adapters:
        layers = sorted({name.partition(".lora_")[0] for name in adapters})
        model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=layers))
        with torch.no_grad():
            for name, parameter in trained(model).items():
                parameter.copy_(adapters[name])
    return model.to(device)


def trained(model):
    return {
        name.removeprefix("base_model.model.").replace(".default.", "."): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def loss(model, rows):
    """The mean over all targets. Leaves its gradients behind, where they are on."""
    targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    total = 0.0
    for row in rows:
        ids, labels = (torch.tensor(row[key], device=model.device) for key in ("input_ids", "labels"))
        logits = model(input_ids=ids[None], use_cache=False).logits[0]
        part = torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="sum") / targets
        if part.requires_grad:
            part.backward()
        total += part.item()
    return total


def gradients(model):
    return {
        name: (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).cpu()
        for name, parameter in trained(model).items()
    }


def norm(tensors):
    return sum(tensor.double().square().sum() for tensor in tensors).sqrt().item()


def relative_errors(found, expected):
    assert found.keys() == expected.keys()
    return {name: norm([found[name] - value]) / (norm([value]) or 1.0) for name, value in expected.items()}
