"""The correspondence between a checkpoint's tensors and the model's, in both directions."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from truetune.errors import BadInput, count, join_names, one_line
from truetune.model import structure
from truetune.model.loading.quantised import Decoded
from truetune.model.loading.stored import Part, Stored
from truetune.model.structure import Model
from truetune.private import transformers as private_transformers
from truetune.private.transformers import Conversion


@dataclass(frozen=True)
class Link:
    """Tensors on disk, and the tensors of the model that they become. Usually one of each."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    conversion: Conversion


class WeightMap:
    """Built from headers alone. Refuses a checkpoint that would leave any tensor of the model without a value."""

    def __init__(self, model: Model, stored: Mapping[str, Stored], origin: str) -> None:
        """`model` is a skeleton without adapters. `origin` names the checkpoint in errors."""
        self.stored = stored
        self._model = model
        self._origin = origin
        conversions, self.unused = private_transformers.match_keys(model, stored)
        expected = model.state_dict()
        self.links = [self._link(conversion, expected) for conversion in conversions]
        self._link_of = {target: link for link in self.links for target in link.targets}
        for group in structure.ties(model):
            if found := [name for name in group if name in self._link_of]:
                expected = {name: tensor for name, tensor in expected.items() if name not in group or name in found}
        if missing := [name for name in expected if name not in self._link_of]:
            extra = (
                f" It holds {count(len(self.unused), 'other')}: {join_names(self.unused, 3)}." if self.unused else ""
            )
            raise BadInput(
                f"{origin} lacks {count(len(missing), 'tensor')} of the model: {join_names(missing)}.{extra} "
                "truetune does not fill gaps with random values."
            )

    @staticmethod
    def for_new(model: Model, dtype: torch.dtype, fp32: Collection[str]) -> "WeightMap":
        """The checkpoint that transformers would save for a model that has none yet. Its tensors hold no data."""
        repeated = {name for group in structure.ties(model) for name in group[1:]}
        parameters = dict(model.named_parameters())
        state = {
            name: tensor.to("meta", dtype)
            if name in parameters and name not in fp32 and not private_transformers.needs_fp32(model, name, dtype)
            else tensor.to("meta")
            for name, tensor in model.state_dict().items()
            if name not in repeated
        }
        saved = private_transformers.as_saved(model, state)
        return WeightMap(model, {name: Stored.of(tensor) for name, tensor in saved.items()}, "The new model")

    def __contains__(self, name: str) -> bool:
        return name in self._link_of

    def stored_dtype(self, name: str) -> torch.dtype:
        return self.stored[self._link_of[name].sources[0]].dtype

    def is_decoded(self, name: str) -> bool:
        return isinstance(self.stored[self._link_of[name].sources[0]].data, Decoded)

    def read(self, name: str, part: Part = ()) -> torch.Tensor:
        """That part of the model's tensor `name`. Reads no more than the part, unless a conversion needs it."""
        conversion = self._link_of[name].conversion
        if conversion.converter is None:
            return self.stored[self._link_of[name].sources[0]].read(part)
        rows = slice(None)
        if part and conversion.stacks_rows and all(len(keys) > 1 for keys in conversion.sources.values()):
            rows, part = part[0], (slice(None), *part[1:])
        values = {match: [self.stored[key].read() for key in keys[rows]] for match, keys in conversion.sources.items()}
        return conversion.apply(self._model, values)[name][part]

    def as_stored(self, link: Link, tensor: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        """The inverse of reading: the link's tensors under their names on disk."""
        values = {name: tensor(name) for name in link.targets}
        if link.conversion.converter is None:
            return {link.sources[0]: values[link.targets[0]]}
        saved = private_transformers.as_saved(self._model, values)
        prefix = f"{self._model.base_model_prefix}."
        return {name if name in link.sources else name.removeprefix(prefix): value for name, value in saved.items()}

    def require_reversible(self) -> None:
        """Find out before training whether the result can be written in the source's form."""
        state = self._model.state_dict()
        for link in self.links:
            try:
                saved = self.as_stored(link, lambda name: state[name].to("meta"))
            except Exception as error:
                raise BadInput(
                    f"{join_names(link.targets)} could not be saved after training: {one_line(error)}"
                ) from None
            if {name: value.shape for name, value in saved.items()} != {n: self.stored[n].shape for n in link.sources}:
                raise BadInput(
                    f"{join_names(link.targets)} could not be saved as {join_names(link.sources)} after training."
                )

    def contradicted_ties(self) -> Iterator[tuple[str, str]]:
        """Pairs that the config ties although the checkpoint gives them different values."""
        for group in structure.ties(self._model):
            first, *others = [name for name in group if name in self] or group[:1]
            for other in others:
                rows = self._model.get_parameter(first).shape[0]
                parts = ((slice(start, min(start + 4096, rows)),) for start in range(0, rows, 4096))
                if not all(
                    torch.equal(self.read(first, part).float(), self.read(other, part).float()) for part in parts
                ):
                    yield first, other

    def _link(self, conversion: Conversion, expected: Mapping[str, torch.Tensor]) -> Link:
        sources = tuple(key for keys in conversion.sources.values() for key in keys)
        if conversion.converter is None:
            results = {conversion.first_target: self.stored[sources[0]].meta()}
        else:
            headers = {match: [self.stored[key].meta() for key in keys] for match, keys in conversion.sources.items()}
            try:
                results = conversion.apply(self._model, headers)
            except Exception as error:
                raise BadInput(f"{self._origin}: cannot combine {join_names(sources)}: {one_line(error)}") from None
        results = {name: value for name, value in results.items() if name in expected}
        for name, value in results.items():
            if value.shape != expected[name].shape:
                raise BadInput(
                    f"{self._origin} gives {name} the shape {list(value.shape)}, "
                    f"but its config calls for {list(expected[name].shape)}."
                )
            if expected[name].is_floating_point() and (not value.is_floating_point() or value.element_size() < 2):
                raise BadInput(f"{self._origin} stores {name} as {value.dtype}. Only mxfp4 and fp8 are read.")
        return Link(sources, tuple(results), conversion)


def untie(model: Model, name: str) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(model.get_parameter(name))))
