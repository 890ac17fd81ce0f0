"""A model as one unsharded fp32 model, of which only one block exists at a time.

Probes and the verifier need sharp answers whatever the layout and the compute type. The mirror is a second skeleton
that borrows each block's weights as it runs, from the live model or a checkpoint, so no rank ever holds the whole.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from truetune.data.batch import MicroBatch
from truetune.model import attention, forward, structure
from truetune.model.forward import Paths
from truetune.model.noise import noisy
from truetune.model.structure import Model
from truetune.model.substitute import slots_by_unit, substitute_in_forward, substituted
from truetune.model.values import Values, rounded
from truetune.private import transformers as private_transformers


class Mirror:
    def __init__(self, skeleton: Model, values: Values, device: torch.device) -> None:
        """`skeleton` is unsharded. Where `values` are sharded, every rank must make the same calls afterwards."""
        self.model = copy.deepcopy(skeleton).eval()
        self.values = self._lender = values
        self.device = device
        self._own_attention = private_transformers.attention_implementation(skeleton)
        self._buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers(remove_duplicate=False)}
        units = slots_by_unit(self.model)
        self._outside_blocks = units.pop(self.model)
        for block, slots in units.items():
            substitute_in_forward(block, slots, self._borrow)

    @contextmanager
    def running(self, types: Mapping[str, torch.dtype] | None = None) -> Iterator[Model]:
        """The model, ready to be called. `types` names the tensors to round first, each to its type."""
        self._lender = rounded(self.values, types or {})
        for name, built in self._buffers.items():
            owner, _, attribute = name.rpartition(".")
            buffer = self._lender(structure.plain_name(name))
            if buffer.dtype != built.dtype and name not in (types or {}) and built.to(buffer).equal(buffer):
                buffer = built  # the live model's own code has rounded it to the compute type
            setattr(self.model.get_submodule(owner), attribute, buffer.to(self.device, built.dtype, copy=True))
        # Each name is borrowed by itself, so that a tie which broke in the live model shows here too.
        borrowed = substituted(self._outside_blocks, self._borrow, keep_ties=False)
        with torch.no_grad(), borrowed, torch.backends.cudnn.flags(allow_tf32=False):
            yield self.model

    def logits(self, paths: Paths, batch: MicroBatch) -> torch.Tensor:
        with self.running() as model, ExitStack() as stack:
            if paths.packed:
                stack.callback(model.set_attn_implementation, self._own_attention)
                attention.install(model)
            return forward.logits(model, paths, batch)

    def noisy(self, dtype: torch.dtype) -> AbstractContextManager[None]:
        return noisy(self.model, dtype, self.device)

    def _borrow(self, name: str, _: torch.Tensor) -> torch.Tensor:
        tensor = self._lender(name).to(self.device)
        return torch.nn.Parameter(tensor.float() if tensor.is_floating_point() else tensor, requires_grad=False)
