"""The mapping between a checkpoint's tensors and the model's, in both directions."""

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

_COMPARED_ROWS = 4096  # rows that are read at a time to compare two tied tensors


@dataclass(frozen=True)
class Link:
    """Tensors on disk, and the tensors of the model that they become. Usually one of each."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    conversion: Conversion


class WeightMap:
    """Reads the model's tensors from a checkpoint, and converts them back to its names and shapes.

    It is built from the headers alone, and refuses a checkpoint that would leave any tensor without a value.
    """

    def __init__(self, model: Model, stored: Mapping[str, Stored], origin: str) -> None:
        """Match `stored` with `model`, a meta model without adapters. `origin` names the checkpoint in errors."""
        self.stored = stored
        self._model = model
        self._origin = origin
        conversions, self.unused = private_transformers.match_keys(model, stored)
        expected = model.state_dict()
        self.links = [self._link(conversion, expected) for conversion in conversions]
        self._link_of = {target: link for link in self.links for target in link.targets}
        # A tied parameter needs to be stored under only one of its names.
        tied_to_stored = set()
        for group in structure.ties(model):
            if any(name in self for name in group):
                tied_to_stored.update(group)
        if missing := [name for name in expected if name not in self and name not in tied_to_stored]:
            extra = ""
            if self.unused:
                extra = f" It contains {count(len(self.unused), 'other')}: {join_names(self.unused, 3)}."
            raise BadInput(
                f"{origin} lacks {count(len(missing), 'tensor')} of the model: {join_names(missing)}.{extra} "
                "truetune does not fill gaps with random values."
            )

    @staticmethod
    def for_new(model: Model, dtype: torch.dtype, fp32: Collection[str]) -> "WeightMap":
        """Return the map of the checkpoint that transformers would save for a newly initialised model.

        Its tensors have no data. Parameters are in `dtype`, except those in `fp32` and those that the model keeps in
        fp32.
        """
        repeated = {name for group in structure.ties(model) for name in group[1:]}
        parameters = dict(model.named_parameters())
        state = {}
        for name, tensor in model.state_dict().items():
            if name in repeated:
                continue
            if name in parameters and name not in fp32 and not private_transformers.needs_fp32(model, name, dtype):
                state[name] = tensor.to("meta", dtype)
            else:
                state[name] = tensor.to("meta")
        saved = private_transformers.as_saved(model, state)
        return WeightMap(model, {name: Stored.of(tensor) for name, tensor in saved.items()}, "The new model")

    def __contains__(self, name: str) -> bool:
        return name in self._link_of

    def stored_dtype(self, name: str) -> torch.dtype:
        """Return the dtype in which the checkpoint stores the model's tensor `name`."""
        return self.stored[self._link_of[name].sources[0]].dtype

    def is_decoded(self, name: str) -> bool:
        """Return whether the model's tensor `name` is stored quantised."""
        return isinstance(self.stored[self._link_of[name].sources[0]].data, Decoded)

    def read(self, name: str, part: Part = ()) -> torch.Tensor:
        """Return a part of the model's tensor `name`. Only that part is read, unless a conversion needs more."""
        conversion = self._link_of[name].conversion
        if conversion.converter is None:
            return self.stored[self._link_of[name].sources[0]].read(part)
        rows = slice(None)
        if part and conversion.stacks_rows and all(len(keys) > 1 for keys in conversion.sources.values()):
            # Each row has source tensors of its own, such as one expert's, so the other rows' need not be read.
            rows = part[0]
            part = (slice(None), *part[1:])
        values = {match: [self.stored[key].read() for key in keys[rows]] for match, keys in conversion.sources.items()}
        return conversion.apply(self._model, values)[name][part]

    def as_stored(self, link: Link, tensor: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        """Convert a link's model tensors, which `tensor` returns by name, to their names and shapes on disk."""
        values = {name: tensor(name) for name in link.targets}
        if link.conversion.converter is None:
            return {link.sources[0]: values[link.targets[0]]}
        saved = private_transformers.as_saved(self._model, values)
        prefix = f"{self._model.base_model_prefix}."
        return {name if name in link.sources else name.removeprefix(prefix): value for name, value in saved.items()}

    def require_reversible(self) -> None:
        """Check before training that every tensor can be saved in the checkpoint's original form."""
        state = self._model.state_dict()
        for link in self.links:
            try:
                saved = self.as_stored(link, lambda name: state[name].to("meta"))
            except Exception as error:
                raise BadInput(
                    f"{join_names(link.targets)} could not be saved after training: {one_line(error)}"
                ) from None
            saved_shapes = {name: value.shape for name, value in saved.items()}
            stored_shapes = {name: self.stored[name].shape for name in link.sources}
            if saved_shapes != stored_shapes:
                raise BadInput(
                    f"{join_names(link.targets)} could not be saved as {join_names(link.sources)} after training."
                )

    def contradicted_ties(self) -> Iterator[tuple[str, str]]:
        """Yield the pairs of names that the config ties although their stored values differ."""
        for group in structure.ties(self._model):
            stored_names = [name for name in group if name in self]
            for other in stored_names[1:]:
                if not self._have_equal_values(stored_names[0], other):
                    yield stored_names[0], other

    def _have_equal_values(self, first: str, other: str) -> bool:
        rows = self._model.get_parameter(first).shape[0]
        for start in range(0, rows, _COMPARED_ROWS):
            part = (slice(start, min(start + _COMPARED_ROWS, rows)),)
            if not torch.equal(self.read(first, part).float(), self.read(other, part).float()):
                return False
        return True

    def _link(self, conversion: Conversion, expected: Mapping[str, torch.Tensor]) -> Link:
        """Run a conversion on meta tensors, check the shapes and dtypes of the result, and return its link."""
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
                    f"{self._origin} stores {name} with the shape {list(value.shape)}, "
                    f"but its config calls for {list(expected[name].shape)}."
                )
            if expected[name].is_floating_point() and (not value.is_floating_point() or value.element_size() < 2):
                raise BadInput(f"{self._origin} stores {name} as {value.dtype}. Only mxfp4 and fp8 are read.")
        return Link(sources, tuple(results), conversion)


def untie(model: Model, name: str) -> None:
    """Give the tied parameter `name` an uninitialised parameter of its own."""
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(model.get_parameter(name))))
