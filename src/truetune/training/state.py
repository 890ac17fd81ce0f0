"""What a checkpoint holds, under names without a trace of the layout.

The sample order, the learning rate and dropout's seed are functions of the step, so they need no state.
"""

from collections.abc import Callable

import torch

from truetune.checkpoint.manifest import Checkpoint
from truetune.checkpoint.run import BASE
from truetune.checkpoint.tensors import Reader
from truetune.errors import BadInput, RunFailed, some
from truetune.model import audit, structure
from truetune.model.load import load_pretrained
from truetune.model.source import locate
from truetune.model.spec import Blueprint
from truetune.model.stored import open_weights
from truetune.model.weights import WeightMap
from truetune.parallel.gathered import Gathered
from truetune.training import shortage
from truetune.training.assemble import Trainer
from truetune.training.optimizer import allocate_state, optimizer_state
from truetune.verification.witness import check_rebuilt, stored_witness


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
