"""Divides a model into pipeline stages.

A stage runs the model's own forward pass, with the other stages' layers replaced by ones that return their input.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from truetune.model import hooks, structure
from truetune.model.structure import Model


def balance(model: Model, stages: int, target_share: float) -> list[range]:
    """Return each stage's layers, chosen to make the slowest stage as fast as possible.

    A layer costs its number of active parameters. The output layer runs only on the fraction `target_share` of tokens.
    """
    stacks = {model.get_parameter(name) for name in structure.expert_stacks(model)}

    def cost(module: nn.Module | None) -> float:
        parameters = module.parameters() if module else ()
        return sum(p.numel() * (structure.active_fraction(model, p) if p in stacks else 1) for p in parameters)

    costs = [cost(layer) for layer in model.get_submodule(structure.layer_list(model))]
    costs[-1] += target_share * cost(model.get_output_embeddings())
    cumulative = list(accumulate(costs, initial=0))

    @cache
    def best(end: int, stage_count: int) -> tuple[float, float, tuple[range, ...]]:
        """Divide the first `end` layers. Return the largest cost, the sum of squares for ties, and the stages."""
        if stage_count == 1:
            return cumulative[end], cumulative[end] ** 2, (range(end),)
        options = []
        for start in range(stage_count - 1, end):
            largest, squares, earlier = best(start, stage_count - 1)
            last = cumulative[end] - cumulative[start]
            options.append((max(largest, last), squares + last**2, (*earlier, range(start, end))))
        return min(options, key=lambda option: option[:2])

    return list(best(len(costs), stages)[2])


def holders(model: Model, stages: Sequence[range], ranks: int) -> dict[str, frozenset[int]]:
    """Return the pipeline ranks that have each parameter, by plain name. Stage k is on rank k % ranks.

    Every rank has the parameters of no stage, such as the final norm: they are small, and the model may use them
    anywhere. Every rank also has those that several ranks share, unless these are only the first and the last.
    """
    layers = model.get_submodule(structure.layer_list(model))
    embedding = structure.embedding(model)
    assignments = []
    for stage, indices in enumerate(stages):
        assignments += [(layers[index], stage % ranks) for index in indices]
    if isinstance(embedding, nn.Embedding):
        assignments.append((embedding, 0))
    assignments.append((model.get_output_embeddings(), ranks - 1))

    users: dict[nn.Parameter, set[int]] = {}
    for module, rank in assignments:
        if module:
            for parameter in module.parameters():
                users.setdefault(parameter, set()).add(rank)

    all_ranks = frozenset(range(ranks))
    by_name = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        using = frozenset(users.get(parameter, ()))
        by_name[structure.plain_name(name)] = using if len(using) == 1 or using == {0, ranks - 1} else all_ranks
    return by_name


def drop_other_stages(model: Model, pipeline_ranks: dict[str, frozenset[int]], rank: int, device: torch.device) -> None:
    """Remove the parameters that pipeline rank `rank` does not have.

    An empty tensor replaces each one, since the model's code may ask for its dtype or device.
    """
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        if rank not in pipeline_ranks[structure.plain_name(name)]:
            module = model.get_submodule(owner)
            delattr(module, attribute)
            setattr(module, attribute, torch.empty(0, dtype=parameter.dtype, device=device))


@dataclass
class EarlyExit:
    """What a stage other than the last has computed. It stays empty in the last stage."""

    hidden: Any = None  # the input of the next stage's first layer
    output: Any = None  # the output of the module that contains the layers


class _StageEnd(Exception):
    """Ends the model's forward pass before the output layer."""


class Stages:
    """Runs one pipeline stage of a model at a time."""

    def __init__(
        self, model: Model, stages: Sequence[range], returns: Sequence[int | None], dtype: torch.dtype
    ) -> None:
        """Prepare the stages, each a range of layers. `dtype` is the dtype of the embedding's output.

        `returns` has the length of the tuple that each layer returns, or None for a tensor.
        """
        name = structure.layer_list(model)
        assert name
        self._layers = model.get_submodule(name)
        self._decoder = model.get_submodule(name.rpartition(".")[0])
        self._embedding = structure.embedding(model)
        self._head = model.get_output_embeddings()
        self._real_layers = list(self._layers)
        self._skipped_layers = [
            _SkippedLayer(layer, length) for layer, length in zip(self._real_layers, returns, strict=True)
        ]
        self._stages = stages
        self._dtype = dtype

    def other_layers(self, stage: int) -> list[nn.Module]:
        """Return the layers of all stages but `stage`."""
        return [layer for index, layer in enumerate(self._real_layers) if index not in self._stages[stage]]

    @contextmanager
    def only(self, stage: int, received: torch.Tensor | None) -> Iterator[EarlyExit]:
        """Make a call of the model within the block run only `stage`, on the hidden states `received`.

        In every stage but the last, the call ends the block early, and the yielded object contains the results.
        """
        indices = self._stages[stage]
        early_exit = EarlyExit()

        def keep(value: torch.Tensor) -> torch.Tensor:
            early_exit.hidden = value
            return value

        def stop(module: nn.Module, args: Any, output: Any = None) -> None:
            early_exit.output = output
            raise _StageEnd

        with ExitStack() as stack:
            stack.callback(self._install, self._real_layers)
            layers: list[nn.Module] = list(self._skipped_layers)
            layers[indices.start : indices.stop] = self._real_layers[indices.start : indices.stop]
            self._install(layers)
            if received is not None:
                # Not as `inputs_embeds`, which some models would scale again.
                stack.enter_context(hooks.on_input(self._real_layers[indices.start], lambda _: received))
                stack.enter_context(self._no_embedding())
            if indices.stop < len(self._real_layers):
                stack.enter_context(hooks.on_input(self._skipped_layers[indices.stop], keep))
                stack.enter_context(self._decoder.register_forward_hook(stop))
                stack.enter_context(self._head.register_forward_pre_hook(stop))
            try:
                yield early_exit
            except _StageEnd:
                return

    def _install(self, layers: Sequence[nn.Module]) -> None:
        for index, layer in enumerate(layers):
            self._layers[index] = layer

    @contextmanager
    def _no_embedding(self) -> Iterator[None]:
        """Make the embedding return NaN, so that the plan check notices a model whose later layers read it."""
        embedding = self._embedding
        original = embedding.forward

        def return_nan(ids: torch.Tensor) -> torch.Tensor:
            return torch.full((*ids.shape, embedding.embedding_dim), math.nan, dtype=self._dtype, device=ids.device)

        embedding.forward = return_nan if isinstance(embedding, nn.Embedding) else original
        try:
            yield
        finally:
            embedding.forward = original


class _SkippedLayer(nn.Module):
    """Replaces a layer and returns its input. It passes on the layer's attributes, which the model may read."""

    def __init__(self, layer: nn.Module, length: int | None) -> None:
        super().__init__()
        self.skipped_layer = layer
        self._length = length

    def __getattr__(self, name: str) -> Any:
        layer = super().__getattr__("skipped_layer")
        return layer if name == "skipped_layer" else getattr(layer, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return the hidden states unchanged, in a tuple of the layer's length if it returns one."""
        value = hooks.hidden_states_of(args, kwargs)
        return value if self._length is None else (value, *[None] * (self._length - 1))
