"""The input of an export, whether it comes from a live run or from a checkpoint."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from truetune.checkpoint.run import BASE, Run
from truetune.export.model_files import Companions
from truetune.export.prompting import Prompting
from truetune.model import structure
from truetune.model.checks.reference_model import Mirror
from truetune.model.loading.weights import untie
from truetune.model.lora import lora
from truetune.model.spec import Blueprint
from truetune.verification.recording import Witness


@dataclass(frozen=True)
class TrainedModel:
    """A model at one step of its run."""

    run: Run
    blueprint: Blueprint
    mirror: Mirror  # supplies the trained weights, one tensor at a time
    adapter_config: Any  # peft's, or None for a model without adapters
    witness: Witness  # what the live model computed at that step
    files: Companions
    prompting: Prompting
    step: int
    total_steps: int

    def merged(self) -> "TrainedModel":
        """Return the same model with its adapters added to the weights. An adapted weight that was tied is untied."""
        adapted = {lora.weight_name(name, layer) for name, layer in lora.adapted_layers(self.mirror.model).items()}
        model = copy.deepcopy(self.blueprint.base)
        tied = {name for group in structure.ties(model) for name in group}
        for name in tied & adapted:
            untie(model, name)
        values = lora.merged_values(self.mirror.model, self.mirror.values)
        return replace(self, mirror=Mirror(model, values, self.mirror.device), adapter_config=None)


def adapter_base(run: Run, blueprint: Blueprint) -> tuple[str, str | None]:
    """Return the name and the revision of the model that an adapter of this run refers to."""
    own = run.path / BASE
    if blueprint.has_own_base and own.is_dir():
        return str(own), None
    return blueprint.described.source.name, blueprint.described.source.revision
