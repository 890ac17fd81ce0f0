"""A model as one unsharded fp32 model, of which only one block exists at a time.

Probes and the verifier need sharp answers whatever the layout and the compute type. The mirror is a second skeleton
that borrows each block's weights as it runs, from the live model or a checkpoint, so no rank ever holds the whole.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from truetune.data.batching.batch import MicroBatch
from truetune.model import structure
from truetune.model.checks.narrow import widened
from truetune.model.forward import attention, forward
from truetune.model.forward.forward import FastPaths
from truetune.model.hooks import slots_by_unit, substitute_in_forward, substituted
from truetune.model.noise import noisy
from truetune.model.structure import Model
from truetune.model.values import Values, rounded
from truetune.private import transformers as private_transformers
from truetune.standalone.precision import full_precision
from truetune.standalone.stock_attention import bounded_attention

_SMALL_BYTES = 1 << 20
_HELD_BYTES = 64 << 20


class ReferenceModel:
    def __init__(
        self, meta_model: Model, values: Values, device: torch.device, prepare: Callable[[Model], None] = lambda _: None
    ) -> None:
        """`skeleton` is unsharded. Where `values` are sharded, every rank must make the same calls afterwards.

        `prepare` may hook into the mirror's own model, where it will see the borrowed weights.
        """
        self.model = copy.deepcopy(meta_model).eval()
        prepare(self.model)
        self._meta_model, self._prepare = meta_model, prepare
        self._source = self._lender = values
        self._held: dict[str, torch.Tensor] | None = None
        self._room = 0
        self.device = device
        self._own_attention = private_transformers.attention_implementation(meta_model)
        buffers, stored = dict(self.model.named_buffers(remove_duplicate=False)), self.model.state_dict().keys()
        self._buffers = {name: buffer.dtype for name, buffer in buffers.items() if name in stored}
        # The others are its own. A model may grow them as it runs, and note their size elsewhere.
        for name in buffers.keys() - stored:
            self._set_buffer(name, buffers[name].to(device))
        units = slots_by_unit(self.model)
        self._outside_blocks = units.pop(self.model)
        for block, slots in units.items():
            substitute_in_forward(block, slots, self._borrow)

    def on_host(self) -> "ReferenceModel":
        """Return the same model, computing on the CPU."""
        return ReferenceModel(
            self._meta_model, lambda name: self._source(name).cpu(), torch.device("cpu"), self._prepare
        )

    def values(self, name: str) -> torch.Tensor:
        if self._held is None or name not in self._held:
            value = self._source(name)
            if self._held is None or value.nbytes > min(self._room, _SMALL_BYTES):
                return value
            self._held[name], self._room = value, self._room - value.nbytes
        return self._held[name]

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """While no weight changes, small tensors are gathered once. Each would cost a collective in every pass."""
        self._held, self._room = {}, _HELD_BYTES
        try:
            yield
        finally:
            self._held = None

    @contextmanager
    def running(self, types: Mapping[str, torch.dtype] | None = None) -> Iterator[Model]:
        """The model, ready to be called. `types` names the tensors to round first, each to its type."""
        self._lender = rounded(self.values, types or {})
        for name, dtype in self._buffers.items():
            self._set_buffer(name, self._lender(structure.plain_name(name)).to(self.device, dtype, copy=True))
        # Each name is borrowed by itself, so that a tie which broke in the live model shows here too.
        borrowed = substituted(self._outside_blocks, self._borrow_for_the_pass, keep_ties=False)
        with torch.no_grad(), borrowed, full_precision(), bounded_attention(self.model):
            yield self.model

    @contextmanager
    def on(self, paths: FastPaths, types: Mapping[str, torch.dtype] | None = None) -> Iterator[Model]:
        with self.running(types) as model, ExitStack() as stack:
            if paths.kernel:
                stack.callback(model.set_attn_implementation, self._own_attention)
                attention.install(model)
            yield model

    def logits(self, paths: FastPaths, batch: MicroBatch) -> torch.Tensor:
        with self.on(paths) as model:
            return forward.logits(model, paths, batch)

    def noisy(self, dtype: torch.dtype) -> AbstractContextManager[None]:
        return noisy(self.model, dtype, self.device)

    def _set_buffer(self, name: str, value: torch.Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(self.model.get_submodule(owner), attribute, value)

    def _borrow(self, name: str, own: torch.Tensor) -> torch.Tensor:
        tensor = self._lender(name).to(self.device)
        return torch.nn.Parameter(tensor.float() if tensor.is_floating_point() else tensor, own.requires_grad)

    def _borrow_for_the_pass(self, name: str, own: torch.Tensor) -> torch.Tensor:
        """The embedding and the output layer are held all through a pass, and are larger than a block."""
        if not own.is_floating_point():
            return self._borrow(name, own)
        return widened(self._lender(name).to(self.device), own.requires_grad)
