"""What a recipe will cost on given hardware, and which layouts would fit there. Fetches and loads no weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from truetune.data.batching import packing, sharing
from truetune.data.batching.order import BatchSampler
from truetune.data.prepare import DataDigests
from truetune.data.samples import Samples
from truetune.errors import BadInput, did_you_mean, join_names
from truetune.estimate import footprint, step_time
from truetune.estimate.devices import DEVICES, peak_of
from truetune.estimate.sizing import Sizing
from truetune.model import structure
from truetune.model.forward.fused import fusion
from truetune.model.loading.info import ModelInfo
from truetune.model.loading.source import locate
from truetune.model.spec import base_model, require_whole_model
from truetune.model.values import DTYPES
from truetune.monitor.terminal import Terminal
from truetune.parallel import gpus
from truetune.parallel.layout import Layout, check_layout, possible_layouts
from truetune.recipe.schema import Recipe, updated
from truetune.training import memory
from truetune.training.job import compute_precision, data_settings, method_defaults, settle

_CPU = torch.device("cpu")
_LISTED = 8
_SAMPLED_STEPS = 8
_REACHED_SHARE = 0.45  # of a device's peak
_BLOCK_SECONDS = 0.002
_NODE, _NEAR, _FAR = 8, 200e9, 40e9


@dataclass(frozen=True)
class Hardware:
    name: str
    kind: str  # as torch calls it
    memory: int  # of a rank
    precision: str
    peak: float | None  # TFLOP/s

    @staticmethod
    def of(name: str | None, ranks: int, recipe: Recipe) -> "Hardware":
        """By default, this machine's."""
        if name is not None and name.lower() != "cpu":
            if not (known := DEVICES.get(name.lower())):
                names = ["cpu", *DEVICES]
                raise BadInput(
                    f"--device {name} is unknown.{did_you_mean(name, names)} Known: {join_names(names, 20)}."
                )
            precision = recipe.model.precision.replace("auto", "bf16" if known.bf16 else "fp32")
            peak = recipe.train.peak_tflops or known.peak(precision)
            return Hardware(name.lower(), "cuda", int(known.gibibytes * 2**30), precision, peak)
        device = torch.device("cuda", 0) if name is None and gpus.count_usable() else _CPU
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        precision = compute_precision(recipe, None, device)
        rate = recipe.train.peak_tflops or peak_of(device, precision)
        return Hardware(name, device.type, memory.available(device, ranks), precision, rate)

    @property
    def cluster(self) -> step_time.Cluster:
        """Without a known peak, only the order of the times means anything."""
        if self.kind == "cpu":
            return step_time.Cluster((self.peak or 0.1) * 1e12 * _REACHED_SHARE, 32, _BLOCK_SECONDS, 1 << 20, 1e9, 1e9)
        return step_time.Cluster((self.peak or 300) * 1e12 * _REACHED_SHARE, 512, _BLOCK_SECONDS, _NODE, _NEAR, _FAR)


def forecast(recipe: Recipe, world: int | None, device: str | None, terminal: Terminal) -> dict[str, Any]:
    """As `truetune plan --json` prints it. `world` is by default the GPUs here, or the least that the layout needs."""
    least = Layout.of(recipe.parallel, 1).fewest_ranks
    layout = Layout.of(recipe.parallel, world or max(least, gpus.count_usable() if device is None else 1))
    hardware = Hardware.of(device, layout.ranks, recipe)
    contents = DataDigests.of(recipe.data)
    info = ModelInfo.of(locate(recipe.model.name), recipe)
    model = base_model(recipe, info, _CPU, terminal.note)
    require_whole_model(recipe, info, model)
    check_layout(layout, model)
    layouts, parameters = possible_layouts(layout.ranks, model, _NODE), model.num_parameters()
    recipe = updated(recipe, data_settings(recipe, info.config) | method_defaults(recipe))
    recipe, trainable, data, plan = settle(recipe, contents, info, model, terminal)
    layouts = [other for other in layouts if not (data.with_images and other.splits_the_model)]
    trainable.apply(model, recipe)
    fusion.fuse_experts(model, _CPU, terminal.note)
    fusion.fuse(model, _CPU, terminal.note)
    sizing = Sizing.of(model, DTYPES[hardware.precision], data, plan)
    memory_profile, work, kind = sizing.memory_profile, sizing.work, hardware.kind
    shares = recipe.data.packing is not False and not (structure.may_drop_out(model) or data.with_images)

    def under(layout: Layout, recipe: Recipe, is_exact: bool = False) -> dict[str, Any]:
        memory_settings = footprint.fit(recipe, memory_profile, layout, work, kind, hardware.memory)
        held, accumulates = work.filled(layout, memory_settings), True
        if is_exact:
            held, accumulates = _micro_batches(data.train, plan, layout, memory_settings.tokens, shares)
        sizes = footprint.footprint(memory_profile, layout, memory_settings, kind, held)
        # In a step's first backward pass, gradients take the room that activations leave.
        room = sizes["activations"]
        if kind == "cpu" and layout.shards > 1:  # the last weights' shards come only as their whole gradients go
            room += round(4 * memory_profile.outside.trained / (layout.shards * layout.model_parts))
        sizes["reused"] = 0 if accumulates else -min(sizes["gradients"], room)
        if kind == "cuda" and not accumulates:  # but the checks may need that room
            sizes["checks"] = footprint.beyond_a_step(memory_profile, layout, memory_settings, sizes)
        return {
            "layout": str(layout),
            "keys": layout.as_keys() | memory_settings.as_keys(),
            "memory": sizes | {"total": sum(sizes.values())},
            "fits": footprint.fits_with_margin(sizes, kind, hardware.memory),
            "seconds_per_step": step_time.seconds(
                memory_profile, layout, memory_settings, work, sizing.run_flops / plan.steps, hardware.cluster
            ),
        }

    free = updated(recipe, dict.fromkeys(footprint.MemorySettings.KEYS, "auto"))
    options = {other: under(other, free, is_exact=other == layout) for other in layouts}
    fitting = sorted(
        (other for other in layouts if options[other]["fits"]), key=lambda o: options[o]["seconds_per_step"]
    )
    own, listed = (
        under(layout, recipe, is_exact=True),
        [under(other, free, is_exact=True) for other in fitting[:_LISTED]],
    )
    for option in () if hardware.peak else (own, *listed):
        option["seconds_per_step"] = None
    return {
        "parameters": parameters,
        "trained_parameters": int(memory_profile.whole.trained),
        "steps": plan.steps,
        "flops": sizing.run_flops,
        "flops_estimated": bool(sizing.flops.doubts),
        "world": layout.ranks,
        "device": hardware.name,
        "device_memory": hardware.memory,
        "precision": hardware.precision,
        **own,
        "layouts": listed,
        "assumptions": _assumptions(sizing, hardware),
    }


def _micro_batches(samples: Samples, plan: BatchSampler, layout: Layout, budget: int, shares: bool) -> tuple[int, bool]:
    """The computed tokens of the largest, and whether a rank has several in a step. From steps all over the run."""
    most, accumulates = 0, layout.pipeline > 1
    for step in np.unique(np.linspace(1, min(plan.steps, len(samples)), _SAMPLED_STEPS).astype(int)):
        rows = [samples[number].input_ids for number in plan.samples(int(step))]
        lanes, lengths = layout.data * layout.pipeline, [len(row) for row in rows]
        split = (
            sharing.distribute(rows, lanes, budget) if shares else packing.distribute(lengths, lanes, budget, "packed")
        )
        accumulates |= any(len(lane) > 1 for lane in split)
        for batch in ([rows[number] for number in members] for lane in split for members in lane):
            most = max(most, sharing.load(batch) if shares else sum(map(len, batch)))
    return most, accumulates


def _assumptions(sizing: Sizing, hardware: Hardware) -> list[str]:
    counted = (
        "counted on a pass over shapes" if sizing.memory_profile.is_traced else "guessed from the sizes of the matrices"
    )
    found = [
        f"A layout fits if it leaves {footprint.MARGIN[hardware.kind]:.0%} of a rank's memory for fragmentation.",
        f"Activations are {counted}, for a longest sample of {sizing.work.longest:,} tokens.",
        "The model passes the probes of packing, of shared prompts and of its layout, which `truetune rehearse` shows.",
        "FLOPs count every sample in full. Shared prompts lower them.",
    ]
    if sizing.flops.doubts:
        found.append(f"FLOPs are an estimate: there is no formula for {join_names(sizing.flops.doubts, 3)}.")
    if hardware.kind == "cuda":
        peak = f"{hardware.peak:g} TFLOP/s" if hardware.peak else "its peak"
        found.append(
            f"Times are for ranking, and are unmeasured on GPUs. A rank reaches {_REACHED_SHARE:.0%} of {peak}, "
            f"takes at least {1000 * _BLOCK_SECONDS:g} ms for a block, "
            f"and exchanges {_NEAR / 1e9:g} GB/s within a node of {_NODE} and {_FAR / 1e9:g} GB/s between nodes."
        )
    return found
