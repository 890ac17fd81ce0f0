"""What a checkpoint holds, under names without a trace of the layout.

The sample order, the learning rate and dropout's seed are functions of the step, so they need no state.
"""

import json
from collections.abc import Callable

import torch

from truetune.checkpoint.manifest import WITNESS, Checkpoint, describe_file
from truetune.checkpoint.run import BASE
from truetune.checkpoint.tensors import Reader
from truetune.data.images.sight import Sight
from truetune.errors import BadInput, RunFailed, some
from truetune.model import audit, structure
from truetune.model.load import load_pretrained
from truetune.model.source import locate
from truetune.model.spec import Blueprint
from truetune.model.stored import open_weights
from truetune.model.values import Values
from truetune.model.weights import WeightMap
from truetune.parallel.gathered import Gathered
from truetune.training import shortage
from truetune.training.assemble import Trainer
from truetune.training.optimizer import allocate_state, optimizer_state
from truetune.verification.witness import Witness, check_rebuilt


def state(blueprint: Blueprint, trainer: Trainer) -> dict[str, torch.Tensor]:
    """Return the live tensors that a checkpoint stores, not copies. With LoRA, the frozen weights are left out."""
    model = trainer.engine.objective.model
    if broken := audit.broken_ties(model, blueprint.base):
        raise RunFailed(f"The tie of {some(broken)} broke during training, so this model is not saved.")
    names: dict[torch.Tensor, str] = {
        parameter: structure.plain_name(name) for name, parameter in model.named_parameters()
    }
    found = {}
    for parameter, name in names.items():
        if parameter.requires_grad or not blueprint.recipe.lora:
            found[f"model.{name}"] = parameter.detach()
    found |= optimizer_state(trainer.optimizer, names)
    if not blueprint.recipe.lora:
        found |= {f"model.{name}": buffer for name, buffer in model.named_buffers() if name in blueprint.weights}
    return found


def restore(blueprint: Blueprint, trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Load the checkpoint into the live model and the optimizer. Every rank must call this."""
    allocate_state(trainer.optimizer, checkpoint.manifest.step)
    if blueprint.recipe.lora and blueprint.recipe.model.init == "random":  # another device would draw other values
        base = locate(str(checkpoint.path.parents[1] / BASE))
        weights = WeightMap(blueprint.base, open_weights(base.weight_files()), base.name)
        load_pretrained(trainer.engine.objective.model, weights)
    reader = Reader(checkpoint)
    live = state(blueprint, trainer)
    reader.require_fit(Gathered(live, trainer.engine.mesh).shapes)
    reader.fill(live)


def require_same_model(
    blueprint: Blueprint, trainer: Trainer, checkpoint: Checkpoint, accept_changes: bool, note: Callable[[str], None]
) -> None:
    """The same tensors make another model if the code under them has changed. `accept_changes` only notes that."""
    mesh, witness = trainer.engine.mesh, stored_witness(checkpoint, blueprint.described.sight)
    if witness is None:
        note(f"{checkpoint.path} was saved without a record of its outputs, so only its checksums are checked.")
        return
    check = shortage.on_host_if_short(lambda own: check_rebuilt(witness, own, "checkpoint"), trainer.mirror, mesh, note)
    own = f"a KL of {check.value:.2g}, where rounding explains {check.limit:.2g}"
    if figures := mesh.agree(None if check.passed else own):
        fault = f"The model in {checkpoint.path} no longer computes what it did when it was saved ({figures})."
        if not accept_changes:
            raise BadInput(f"{fault} Has transformers changed? To go on all the same, give --accept-changes.")
        note(fault)


def tokenizer_digests(blueprint: Blueprint) -> dict[str, str]:
    """Return the digest of each file that comes from `model.tokenizer`. The base model's identity covers its own."""
    words = blueprint.described.source.words
    files = blueprint.companions.files.items()
    return {name: describe_file(path)["sha256"] for name, path in files if words and path.is_relative_to(words.folder)}


def tokenizer_changes(blueprint: Blueprint, checkpoint: Checkpoint) -> list[str]:
    """Return a clause that names the files of `model.tokenizer` that have changed since the checkpoint, if any."""
    words, before = blueprint.described.source.words, checkpoint.manifest.tokenizer_files
    if not (words and before):
        return []
    now = tokenizer_digests(blueprint)
    # Offline, a hub model goes without the files that the cache lacks.
    names = before.keys() & now.keys() if words.revision else before.keys() | now.keys()
    edited = sorted(name for name in names if before.get(name) != now.get(name))
    return [f"model.tokenizer has changed ({some(edited)} in {words.name})"] if edited else []


def stored_witness(checkpoint: Checkpoint, sight: Sight | None) -> Witness | None:
    """Return None for a checkpoint that was saved without a record of the model's outputs."""
    if not checkpoint.is_checked:
        return None
    return Witness(**json.loads((checkpoint.path / WITNESS).read_bytes()), sight=sight)


def saved_values(blueprint: Blueprint, checkpoint: Checkpoint) -> Values:
    """The model of that step, read from the disk whenever a tensor is asked for."""
    reader, base = Reader(checkpoint), blueprint.base_values()
    first = structure.first_names(blueprint.base)

    def value(name: str) -> torch.Tensor:
        key = f"model.{first.get(name, name)}"
        return reader.read(key) if key in reader.headers else base(name)

    return value
