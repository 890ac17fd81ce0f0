"""Gives each kind of attention layer on a GPU the fastest kernel that passes its check."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from truetune.model.forward.kernels import blockwise, check, flex, varlen
from truetune.model.forward.kernels.layer import Kernel, Layer, Visibility

VARLEN, FLEX, BLOCKWISE = "flash attention", "FlexAttention", "attention in blocks"


class Kernels:
    """A `Kernel` that passes each call on. Until `choose` is called, it notes the layers and works in blocks."""

    def __init__(self) -> None:
        self._chosen: dict[tuple[Layer, bool], tuple[str, Kernel]] = {}  # by layer, and whether its mask has chunks
        self._layers: dict[Layer, None] = {}
        self._has_chunks = False

    @property
    def names(self) -> set[str]:
        """The kernels that were chosen."""
        return {name for name, _ in self._chosen.values()}

    def __call__(
        self,
        layer: Layer,
        visibility: Visibility,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        kind = (layer, visibility.chunk is not None)
        self._layers[layer] = None
        self._has_chunks |= kind[1]
        kernel = self._chosen[kind][1] if kind in self._chosen else blockwise.attend
        return kernel(layer, visibility, query, key, value, sinks)

    def forget_layers(self) -> None:
        """Forget the fp32 layers of the probes. That their long samples met chunks is kept."""
        self._layers.clear()

    def choose(self, device: torch.device) -> list[str]:
        """Check kernels for the layers that have run, and return a sentence on each that failed. No collective."""
        faults = {}
        # Evaluation has no dropout.
        layers = dict.fromkeys(own for layer in self._layers for own in (layer, replace(layer, dropout=0.0)))
        for layer, has_chunks in product(layers, sorted({False, self._has_chunks})):
            failed = {}
            self._chosen[layer, has_chunks] = BLOCKWISE, blockwise.attend
            for name, kernel in _candidates(layer, has_chunks, device):
                failed[name] = check.fault(kernel, layer, device, has_chunks)
                if failed[name] is None:
                    self._chosen[layer, has_chunks] = name, kernel
                    break
            chosen = self._chosen[layer, has_chunks][0]
            for name, fault in failed.items():
                if fault:
                    faults[name, chosen] = f"{name[0].upper()}{name[1:]} is off, so {chosen} is used: {fault}."
        return list(faults.values())


def _candidates(layer: Layer, has_chunks: bool, device: torch.device) -> Iterator[tuple[str, Kernel]]:
    if not has_chunks and varlen.serves(layer, device):
        yield VARLEN, varlen.attend
    yield FLEX, flex.attend
    yield FLEX, partial(flex.attend, tiles=flex.SMALL_TILES)
