"""Pipeline stages: the model's own forward pass, in which the layers of other stages pass their input on."""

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
    """Each stage's layers, so that the slowest is as fast as can be. The output layer runs on that share of tokens."""
    stacks = {model.get_parameter(name) for name in structure.expert_stacks(model)}

    def cost(module: nn.Module | None) -> float:
        parameters = module.parameters() if module else ()
        return sum(p.numel() * (structure.active_share(model, p) if p in stacks else 1) for p in parameters)

    costs = [cost(layer) for layer in model.get_submodule(structure.layer_list(model))]
    costs[-1] += target_share * cost(model.get_output_embeddings())
    before = list(accumulate(costs, initial=0))

    @cache
    def best(end: int, parts: int) -> tuple[float, float, tuple[range, ...]]:
        """For the first `end` layers: the largest cost, the sum of squares to break ties, and the parts."""
        if parts == 1:
            return before[end], before[end] ** 2, (range(end),)
        options = []
        for start in range(parts - 1, end):
            (largest, squares, earlier), last = best(start, parts - 1), before[end] - before[start]
            options.append((max(largest, last), squares + last**2, (*earlier, range(start, end))))
        return min(options, key=lambda option: option[:2])

    return list(best(len(costs), stages)[2])


def holders(model: Model, stages: Sequence[range], ranks: int) -> dict[str, frozenset[int]]:
    """For each parameter by plain name, the pipeline ranks that hold it. Stage k is on rank k % ranks.

    All hold what belongs to no stage, such as the last norm: it is small, and the model may use it anywhere.
    """
    layers, embedding = model.get_submodule(structure.layer_list(model)), structure.embedding(model)
    homes = [(layers[index], number % ranks) for number, own in enumerate(stages) for index in own]
    homes += [(embedding, 0)] * isinstance(embedding, nn.Embedding) + [(model.get_output_embeddings(), ranks - 1)]
    found: dict[nn.Parameter, set[int]] = {}
    for module, rank in homes:
        for parameter in module.parameters() if module else ():
            found.setdefault(parameter, set()).add(rank)
    everyone = frozenset(range(ranks))
    return {
        structure.plain_name(name): frozenset(own) if len(own) == 1 or own == {0, ranks - 1} else everyone
        for name, parameter in model.named_parameters(remove_duplicate=False)
        for own in [found.get(parameter, set())]
    }


def drop_foreign(model: Model, held_by: dict[str, frozenset[int]], rank: int, device: torch.device) -> None:
    """An empty tensor takes each one's place, since the model's code may ask for its type or device."""
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        if rank not in held_by[structure.plain_name(name)]:
            delattr(module := model.get_submodule(owner), attribute)
            setattr(module, attribute, torch.empty(0, dtype=parameter.dtype, device=device))


@dataclass
class Handover:
    """What a stage before the last has computed."""

    hidden: Any = None
    output: Any = None  # of the module that holds the layers


class _StageEnd(Exception):
    pass


class Stages:
    def __init__(
        self, model: Model, stages: Sequence[range], returns: Sequence[int | None], dtype: torch.dtype
    ) -> None:
        """`returns` has the length of the tuple that each layer gives, or None. `dtype` is the embedding's."""
        name = structure.layer_list(model)
        assert name
        self._layers, self._decoder = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
        self._embedding, self._head = structure.embedding(model), model.get_output_embeddings()
        self._real = list(self._layers)
        self._skipped = [_Skipped(layer, length) for layer, length in zip(self._real, returns, strict=True)]
        self._stages, self._dtype = stages, dtype

    def other_layers(self, stage: int) -> list[nn.Module]:
        return [layer for index, layer in enumerate(self._real) if index not in self._stages[stage]]

    @contextmanager
    def only(self, stage: int, received: torch.Tensor | None) -> Iterator[Handover]:
        """Call the model inside this. In a stage before the last, the call ends early and the handover is filled."""
        own, handover = self._stages[stage], Handover()

        def keep(value: torch.Tensor) -> torch.Tensor:
            handover.hidden = value
            return value

        def stop(module: nn.Module, args: Any, output: Any = None) -> None:
            handover.output = output
            raise _StageEnd

        with ExitStack() as stack:
            stack.callback(self._place, self._real)
            self._place([(self._real if i in own else self._skipped)[i] for i in range(len(self._real))])
            if received is not None:
                # Not as `inputs_embeds`, which some models would scale again.
                stack.enter_context(hooks.on_input(self._real[own.start], lambda _: received))
                stack.enter_context(self._no_embedding())
            if own.stop < len(self._real):
                stack.enter_context(hooks.on_input(self._skipped[own.stop], keep))
                stack.enter_context(self._decoder.register_forward_hook(stop))
                stack.enter_context(self._head.register_forward_pre_hook(stop))
            try:
                yield handover
            except _StageEnd:
                return

    def _place(self, layers: Sequence[nn.Module]) -> None:
        for index, layer in enumerate(layers):
            self._layers[index] = layer

    @contextmanager
    def _no_embedding(self) -> Iterator[None]:
        """It gives NaN, so that the proof notices a model whose later layers read it."""
        embedding, own = self._embedding, self._embedding.forward

        def blank(ids: torch.Tensor) -> torch.Tensor:
            return torch.full((*ids.shape, embedding.embedding_dim), math.nan, dtype=self._dtype, device=ids.device)

        embedding.forward = blank if isinstance(embedding, nn.Embedding) else own
        try:
            yield
        finally:
            embedding.forward = own


class _Skipped(nn.Module):
    """Stands in for a layer, whose attributes the model may read."""

    def __init__(self, layer: nn.Module, length: int | None) -> None:
        super().__init__()
        self.skipped_layer, self._length = layer, length

    def __getattr__(self, name: str) -> Any:
        layer = super().__getattr__("skipped_layer")
        return layer if name == "skipped_layer" else getattr(layer, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        value = hooks.among(args, kwargs)
        return value if self._length is None else (value, *[None] * (self._length - 1))
