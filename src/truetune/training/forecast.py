"""`truetune plan`: what a recipe needs on given hardware, and the layouts that fit. It loads no weights."""

from dataclasses import replace
from typing import Any

from truetune.errors import BadInput
from truetune.estimate import advice
from truetune.estimate.footprint import MemorySettings, fits_with_margin
from truetune.estimate.hardware import Hardware
from truetune.monitor.terminal import Terminal
from truetune.parallel.layout import Layout
from truetune.recipe.schema import Recipe, updated
from truetune.training.layout_choice import Choice, choose_layout, with_layout
from truetune.training.planning import assumptions, hours, problems
from truetune.training.planning.host_memory import HostMemory
from truetune.training.planning.hours import Hours
from truetune.training.planning.layouts import LayoutEstimate
from truetune.training.planning.storage import Storage
from truetune.training.planning.target import Allocation, Target
from truetune.training.planning.workload import Workload

_MAX_LISTED_LAYOUTS = 8
_AMPLE_MEMORY = 1 << 60


def forecast(
    recipe: Recipe,
    world: int | None,
    device: str | None,
    terminal: Terminal,
    memory: int | None = None,
    ranks_per_node: int | None = None,
    allocation: Allocation | None = None,
) -> dict[str, Any]:
    """Return the estimate that `truetune plan --json` prints.

    `world` is the number of ranks. It defaults to this machine's GPUs, or the fewest ranks that the layout needs.
    `memory` is the bytes of a device, and `allocation` what a Slurm job gets.
    """
    target = Target.of(recipe, world, device, memory, allocation, ranks_per_node)
    workload = Workload.of(recipe, target, terminal)
    if (kept := workload.kept_precision) not in (None, target.hardware.precision):
        keeps = f"The run in {workload.output} has begun in {kept} and keeps that"
        if kept == "bf16" and target.is_gpu:  # `auto` is bf16 on every GPU that has it
            raise BadInput(f"{keeps}, but a {target.hardware.name} has no bf16. Set model.precision to fp16 or fp32.")
        terminal.note(f"{keeps}, so this plan does too.")
        recipe = updated(recipe, {"model.precision": kept, "output": str(workload.output)})
        target = Target.of(recipe, world, device, memory, allocation, ranks_per_node)
        workload = Workload.of(recipe, target, Terminal(quiet=True))
    recipe = workload.recipe
    sizing = workload.sizing
    hardware = target.hardware
    host = HostMemory(recipe, workload.model, workload.second, target.ranks, hardware.ranks_per_node, workload.samples)
    if target.is_gpu and target.node_memory:
        hardware = replace(hardware, host_memory=host.free_for_a_rank(target.node_memory))

    choice = _choose(workload, hardware, recipe, target.ranks)
    layout = choice.layout if recipe.parallel.auto else Layout.of(recipe.parallel, target.ranks)
    resolved = with_layout(recipe, layout)
    planner = hardware.planner(resolved, sizing, layout)
    planner.require_supported()
    estimate = LayoutEstimate.of(workload, hardware, layout, planner.fit())
    changes = [] if estimate.fits else advice.smallest_changes(planner)

    host = replace(host, recipe=resolved)
    if target.is_gpu:
        host = replace(host, offloaded=estimate.host_memory)
    else:
        host = replace(host, on_a_cpu=_on_a_cpu(workload, target, resolved, estimate))
    times = Hours.of(workload, target, estimate.seconds_per_step) if estimate.seconds_per_step else None
    storage = Storage.of(workload, times.timed_saves if times else None)
    time_fields = _time_fields(workload, target, times)
    fits_as_seen = not estimate.fits and _fits_as_seen(workload, hardware, resolved, layout)
    found = [
        *problems.of_memory(workload, target, estimate, choice, changes, fits_as_seen),
        *problems.of_host_memory(target, host.needed()),
        *problems.of_disk(workload, storage),
        *(problems.of_time(times, target, time_fields["requeues"]) if times else ()),
    ]
    return {
        **_work_fields(workload, estimate),
        "world": target.ranks,
        "nodes": target.nodes,
        "ranks_per_node": hardware.ranks_per_node,
        "is_slurm_job": allocation is not None,
        "device": hardware.name,
        "device_source": target.device_source,
        "device_memory": hardware.memory,
        "precision": hardware.precision,
        **estimate.as_json(),
        "is_layout_automatic": recipe.parallel.auto,
        "auto": {"layout": str(choice.layout), "fits": choice.fits, "reason": choice.reason},
        "changes": [change._asdict() for change in changes],
        "layouts": [each.as_json() for each in _listed(workload, hardware, choice)],
        "node_memory": host.needed(),
        "rehearsal_node_memory": host.needed(is_rehearsal=True),
        "node_memory_limit": target.node_memory,
        "checkpoint_bytes": workload.model.checkpoint_bytes,
        "disk": storage.as_json(),
        **time_fields,
        "problems": [problem._asdict() for problem in found],
        "assumptions": assumptions.of_the_steps(workload, target, estimate.settings.tokens),
        "job_assumptions": assumptions.of_the_job(workload, target, times),
    }


def _choose(workload: Workload, hardware: Hardware, recipe: Recipe, ranks: int) -> Choice:
    """Return what `parallel: auto` takes under that recipe's memory settings."""
    planner = hardware.planner(recipe, workload.sizing, Layout(ranks))
    return choose_layout(planner, workload.layouts, workload.step_flops, hardware.cluster)


def _listed(workload: Workload, hardware: Hardware, choice: Choice) -> list[LayoutEstimate]:
    """Return the best layouts that fit, if all memory settings are left to `auto`."""
    automatic = updated(workload.recipe, dict.fromkeys(MemorySettings.KEYS, "auto"))
    if automatic != workload.recipe:
        choice = _choose(workload, hardware, automatic, choice.layout.ranks)
    return [
        LayoutEstimate.of(workload, hardware, layout, hardware.planner(automatic, workload.sizing, layout).fit())
        for layout in choice.fitting[:_MAX_LISTED_LAYOUTS]
    ]


def _on_a_cpu(workload: Workload, target: Target, recipe: Recipe, estimate: LayoutEstimate) -> int:
    """Return the bytes of a CPU rank. A node of unknown size may have room for the settings that need most."""
    if target.node_memory or not target.allocation:
        return estimate.total
    ample = replace(target.hardware, memory=_AMPLE_MEMORY)
    settings = ample.planner(recipe, workload.sizing, estimate.layout).fit()
    return LayoutEstimate.of(workload, ample, estimate.layout, settings).total


def _fits_as_seen(workload: Workload, hardware: Hardware, recipe: Recipe, layout: Layout) -> bool:
    """Return whether sampled data would fit if it had no longer sample than those that were seen."""
    if workload.sample is None:
        return False
    seen = replace(workload, sizing=workload.sample.as_seen(workload.sizing))
    planner = hardware.planner(recipe, seen.sizing, layout)
    if workload.recipe.parallel.auto:
        planner = _choose(seen, hardware, recipe, layout.ranks).planner
    return fits_with_margin(planner.footprint(planner.fit()), hardware.device_type, hardware.memory)


def _work_fields(workload: Workload, estimate: LayoutEstimate) -> dict[str, Any]:
    sizing = workload.sizing
    sample = workload.sample
    step_seconds = estimate.seconds_per_step
    return {
        "parameters": workload.parameters,
        "trained_parameters": int(sizing.memory_profile.full_model.trained),
        "objective": workload.recipe.objective.name,
        "second_model_parameters": workload.second.total or None,
        "samples": workload.samples,
        "is_sampled": sample is not None,
        "sample": sample.as_json() if sample else None,
        "cached_share": sample.cached_share if sample else 1.0,
        "tokenising_seconds": sample.tokenising_seconds if sample else 0.0,
        "steps": workload.steps,
        "steps_done": workload.done,
        "flops": sizing.run_flops + sizing.reference_flops,
        "reference_flops": sizing.reference_flops,
        # The reference pass is assumed to reach the steps' rate.
        "reference_seconds": step_seconds * sizing.reference_flops / workload.step_flops if step_seconds else None,
        "flops_estimated": bool(sizing.flops.without_formula),
    }


def _time_fields(workload: Workload, target: Target, times: Hours | None) -> dict[str, Any]:
    """Return the fields on time. Without a known peak, only a save can be estimated."""
    timing = times.timing if times else hours.estimated_timing(workload, target, 0)
    jobs = times.jobs(target.time_limit, resumes=bool(workload.done)) if times else None
    parts = times.parts(jobs) if times else None
    seconds = sum(parts.values()) if parts else None
    return {
        "seconds": seconds,
        "time": parts,
        "gpu_hours": seconds * target.ranks / 3600 if seconds and target.is_gpu else None,
        "time_limit": target.time_limit,
        "requeues": jobs.requeues if jobs else None,
        "save_seconds": timing.save_seconds,
        "notice_seconds": target.notice_seconds(timing),
    }
