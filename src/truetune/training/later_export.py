"""`truetune export`: any checkpoint, in one process, with one layer in memory at a time."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from truetune.checkpoint import companions, manifest
from truetune.checkpoint.durable import published, writing
from truetune.checkpoint.folder import Marker, require_run
from truetune.checkpoint.manifest import Checkpoint, Damaged
from truetune.checkpoint.run import BASE, PROBES, VERIFICATION, Run
from truetune.errors import BadInput, RunFailed, some
from truetune.model.lora_targets import as_accepted
from truetune.model.mirror import Mirror
from truetune.model.remote import trust
from truetune.model.remote.files import code_files
from truetune.model.source import locate
from truetune.observe.terminal import Terminal
from truetune.parallel.mesh import Mesh, own_device
from truetune.recipe.schema import exports_an_adapter, updated
from truetune.training import export_type, exporting
from truetune.training.blueprint import Blueprint, base_model, map_weights
from truetune.training.inputs import Described
from truetune.training.learning import Learning
from truetune.training.resume import newest_whole
from truetune.training.state import saved_values, stored_witness, tokenizer_changes
from truetune.verification import reference, verdict
from truetune.verification.witness import Witness, check_rebuilt, check_training


def export_step(
    run: Run, out: Path, step: int | None, merge: bool, dtype: str | None, terminal: Terminal, trust_code: bool = False
) -> None:
    """`out` is new or empty. Without `step`, the newest whole checkpoint; without `dtype`, the recipe's."""
    marker = require_run(run)
    checkpoint = _choose(run, step, terminal)
    recipe = checkpoint.manifest.recipe
    if merge and not recipe.lora:
        raise BadInput(f"--merge is for LoRA, and {run.path} is a full fine-tune.")
    merge = merge or bool(recipe.lora and not exports_an_adapter(recipe))
    if recipe.lora and not merge and dtype not in (None, "auto", "source", "fp32"):
        raise BadInput(f"Adapters are always exported in fp32. For a whole model in {dtype}, add --merge.")
    blueprint, mirror, adapter_config, witness = rebuild(run, checkpoint, dtype, trust_code)
    for remark in blueprint.described.source.remarks():
        terminal.note(remark)
    terminal.say(f"Exporting step {checkpoint.manifest.step} of {run.path}")
    if checkpoint.manifest.step != marker.steps and step is None:
        terminal.note(f"That is not the end of training, which is at step {marker.steps}.")

    checks = [check_rebuilt(witness, mirror, "checkpoint"), check_training(witness, mirror, blueprint.dtype)]
    if merge:
        mirror = exporting.merged(blueprint, mirror)
        checks.append(check_rebuilt(witness, mirror, "merge"))
    if is_whole_model := merge or not recipe.lora:
        blueprint.weights.require_reversible()
    with _alone(out), published(out, replace=False) as folder:
        if is_whole_model:
            chosen = export_type.choose(blueprint, mirror, witness.inputs, Mesh(mirror.device))
            exported = exporting.write_model(folder, blueprint, mirror, chosen)
        else:
            source = blueprint.described.source
            adapter = exporting.Adapter(adapter_config, source.name, source.revision)
            if not blueprint.loads_plainly:
                raise BadInput(f"{run.path / BASE} is gone, and the adapter needs it. Add --merge.")
            exported = exporting.write_adapter(folder, blueprint, mirror, adapter)
    with tempfile.TemporaryDirectory() as probes:
        reference.record(Path(probes), mirror, witness.inputs, exported, checks)
        verdict.check(out, [Path(probes)], out / VERIFICATION, terminal)
        if is_whole_model:
            _keep_reference(run, marker, checkpoint, Path(probes), out, terminal)


def rebuild(
    run: Run, checkpoint: Checkpoint, dtype: str | None = None, trust_code: bool = False
) -> tuple[Blueprint, Mirror, Any, Witness]:
    """The checkpoint's model, peft's config for it, and what it computed when it was live. Needs no data."""
    then = checkpoint.manifest
    recipe = updated(then.recipe, {"export.dtype": dtype or then.recipe.export.dtype})
    if has_own_base := recipe.lora and (recipe.model.init == "random" or (run.path / BASE).is_dir()):
        recipe = updated(recipe, {"model.init": "pretrained", "model.config": {}, "model.tokenizer": None})
        source = locate(str(run.path / BASE))
    else:
        places = (then.identity.base, require_run(run).identity.base, recipe.model.name)
        name = next((place for place in places if then.identity.revision or Path(place).is_dir()), None)
        if name is None:
            raise BadInput(f"The base model has left {places[0]}. Run the training command with its new place first.")
        source = locate(name, then.identity.revision)
    if recipe.model.trust_remote_code:
        trust.require(code_files(source), source.name, trust_code)
    described = Described.of(source, recipe)
    if then.template:
        described.tokenizer.chat_template = then.template
    base = base_model(recipe, described, own_device(), lambda _: None)
    learning = Learning.choose(base, as_accepted(recipe, recipe), bool(described.sight))
    extras = companions.gather(described.source, described.config, described.tokenizer, then.template, then.stop_ids)
    weights, fp32 = map_weights(recipe, described, base, lambda _: None)
    blueprint = Blueprint(
        recipe, described, base, weights, fp32, learning, extras, then.habits, (then.step, then.steps)
    )
    now = replace(then.identity, base=described.source.name, base_files={} if has_own_base else blueprint.base_files())
    if not has_own_base and (changes := now.base_changes_since(then.identity)):
        raise BadInput(f"Cannot export {checkpoint.path}: {changes[0]}.")
    if changes := tokenizer_changes(blueprint, checkpoint):
        raise BadInput(f"Cannot export {checkpoint.path}: {changes[0]}. Put back the files that it was trained with.")

    model, adapter_config = blueprint.build()
    witness = stored_witness(checkpoint, described.sight)
    if witness is None:
        raise BadInput(
            f"{checkpoint.path} was saved without a record of its outputs, so its export could not be verified. "
            "Run the training command, which goes on from it, or choose another --step."
        )
    return blueprint, Mirror(model, saved_values(blueprint, checkpoint), own_device()), adapter_config, witness


@contextmanager
def _alone(out: Path) -> Iterator[None]:
    path = out.with_name(f".{out.name}.lock")
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(path).acquire(blocking=False)
        except Timeout:
            raise BadInput(f"--out: another export is being written to {out}.") from None
    with lock:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _choose(run: Run, step: int | None, terminal: Terminal) -> Checkpoint:
    if step is None:
        if checkpoint := newest_whole(run, Mesh(own_device()), terminal.note):
            return checkpoint
        raise BadInput(f"{run.path} holds no usable checkpoint.")
    if step not in (steps := manifest.saved_steps(run)):
        raise BadInput(f"{run.path} has no checkpoint of step {step}. It has: {some(steps[::-1], 20) or 'none'}.")
    try:
        checkpoint = manifest.read(run, step)
        checkpoint.require_whole()
    except Damaged as error:
        raise BadInput(f"{manifest.place(run, step)} is damaged: {error}.") from None
    return checkpoint


def _keep_reference(
    run: Run, marker: Marker, checkpoint: Checkpoint, probes: Path, out: Path, terminal: Terminal
) -> None:
    """So that `verify` can judge copies of the trained model in this form too."""
    is_last = marker.finished and marker.steps == checkpoint.manifest.step and (run.path / PROBES).is_dir()
    recipe, place = checkpoint.manifest.recipe, verdict.variant(run, out)
    if not is_last or (not exports_an_adapter(recipe) and place == verdict.variant(run, run.export)):
        return
    try:
        with published(place) as folder:
            shutil.copytree(probes, str(folder), dirs_exist_ok=True, copy_function=shutil.copyfile)
    except RunFailed as error:
        terminal.note(f"`truetune verify` will not know this form of the model. {error}")
