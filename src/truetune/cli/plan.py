"""`truetune plan`."""

import json
from typing import Any

from truetune.data.read.sources import require_sources
from truetune.errors import count
from truetune.monitor.terminal import Terminal, duration
from truetune.recipe.schema import Recipe, flatten


def show_plan(recipe: Recipe, world: int | None, device: str | None, as_json: bool) -> None:
    require_sources(recipe.data)

    from truetune.training.forecast import forecast

    terminal = Terminal(to_stderr=as_json)
    found = forecast(recipe, world, device, terminal)
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        terminal.say("\n".join([*_summary(found), "", *_layouts(found, recipe), "", "Assumptions"]))
        terminal.say("\n".join(f"  {line}" for line in found["assumptions"]))


def _summary(found: dict[str, Any]) -> list[str]:
    sizes, keys, seconds = found["memory"], found["keys"], found["seconds_per_step"]
    about = f", about {duration(seconds * found['steps'])}" if seconds else ""
    return [
        f"Model  {found['parameters']:,} parameters, {found['trained_parameters']:,} to train",
        f"Work   {count(found['steps'], 'step')}, {found['flops']:.3g} FLOPs{about}",
        f"Ranks  {found['world']} x {found['device']} in {found['precision']}: {found['layout']}",
        f"       micro-batches of up to {keys['train.micro_batch_tokens']:,} tokens{_savings(keys)}",
        f"Memory {_size(sizes['total'])} on a rank, which has {_size(found['device_memory'])}: "
        + ("it fits" if found["fits"] else "it does NOT fit"),
        *(f"       {kind:<12}{_size(size):>10}" for kind, size in sizes.items() if size and kind != "total"),
    ]


def _layouts(found: dict[str, Any], recipe: Recipe) -> list[str]:
    if not found["layouts"]:
        cures = ["more ranks (--world)", "shorter samples (data.max_length)", *["LoRA"] * (not recipe.lora)]
        return [f"No layout fits. Try {' or '.join(cures)}."]
    lines, given = ["Layouts that fit, best first"], dict(flatten(recipe))
    for option in found["layouts"]:
        seconds = f"{option['seconds_per_step']:>8.3g} s a step" if option["seconds_per_step"] else ""
        changed = {key: value for key, value in option["keys"].items() if given[key] not in ("auto", value)}
        flags = " ".join(f"--{key} {json.dumps(value)}" for key, value in changed.items()) or "as in the recipe"
        lines.append(f"{_size(option['memory']['total']):>10}{seconds}  {option['layout']}{_savings(option['keys'])}")
        lines.append(f"{'':<{12 + len(seconds)}}{flags}")
    return lines


def _savings(keys: dict[str, Any]) -> str:
    names = {
        "train.activation_checkpointing": "activation checkpointing",
        "parallel.reshard_after_forward": "resharding",
    }
    return f", with {used}" if (used := " and ".join(name for key, name in names.items() if keys[key])) else ""


def _size(size: int) -> str:
    return f"{size / 1e9:,.2f} GB"
