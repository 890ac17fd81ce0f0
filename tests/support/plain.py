"""The reference: transformers, one sample at a time. It shares no code with truetune."""

import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func


def load(folder, adapters=None, rank=4, device="cpu"):
    """`adapters` gives LoRA's values by names such as `model.layers.0.mlp.up_proj.lora_A.weight`."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if adapters:
        layers = sorted({name.partition(".lora_")[0] for name in adapters})
        model = adapted(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=layers), adapters)
    return model.to(device)


def adapted(model, config, adapters):
    return _with_values(get_peft_model(model, config), adapters)


def load_adapter(export, adapters):
    """An exported adapter's layers, with the values in `adapters`."""
    model = AutoPeftModelForCausalLM.from_pretrained(export, is_trainable=True, attn_implementation="eager").eval()
    return _with_values(model, adapters)


def _with_values(model, adapters):
    with torch.no_grad():
        for name, parameter in trained(model).items():
            parameter.copy_(adapters[name])
    return model


def trained(model):
    return {
        name.removeprefix("base_model.model.").replace(".default.", "."): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def loss(model, rows, balance=0.0):
    """The mean over all targets. Leaves its gradients behind, where they are on."""
    targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    total = 0.0
    for row in rows:
        ids, labels = (torch.tensor(row[key], device=model.device) for key in ("input_ids", "labels"))
        output = model(input_ids=ids[None], use_cache=False, **({"output_router_logits": True} if balance else {}))
        part = torch.nn.functional.cross_entropy(output.logits[0, :-1], labels[1:], reduction="sum") / targets
        if balance:
            part += balance * aux_loss(model, output) * (labels[1:] != -100).sum() / targets
        if part.requires_grad:
            part.backward()
        total += part.item()
    return total


def aux_loss(model, output):
    """The model's own, or else Mixtral's."""
    if getattr(output, "aux_loss", None) is not None:
        return output.aux_loss
    config = model.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", None) or config.moe_topk
    return load_balancing_loss_func(tuple(output.router_logits), output.router_logits[0].shape[-1], chosen)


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


def floored_errors(found, expected):
    """Some gradients are zero but for rounding, such as that of a key's bias."""
    assert found.keys() == expected.keys()
    floor = 1e-3 * norm(expected.values())
    return {name: norm([found[name] - value]) / max(norm([value]), floor) for name, value in expected.items()}
