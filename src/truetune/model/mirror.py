"""The live model as one unsharded fp32 model, of which only one block exists at a time.

Probes and the verifier need sharp answers whatever the layout and the compute type. The mirror is a second skeleton
that borrows each block's weights from the live model as it runs, so no rank ever holds the whole.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from truetune.data.batch import MicroBatch
from truetune.model import attention, forward, structure
from truetune.model.forward import Paths
from truetune.model.structure import Model
from truetune.model.substitute import slots_by_unit, substitute_in_forward, substituted
from truetune.private import transformers as private_transformers


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """For a sharded tensor this is a collective: every rank must ask for the same ones in the same order."""
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


class Mirror:
    def __init__(self, live: Model, device: torch.device) -> None:
        """Call while `live` is still an unsharded skeleton. Every rank must make the same calls afterwards."""
        self.model = copy.deepcopy(live).eval()
        self.device = device
        self._live = live
        self._own_attention = private_transformers.attention_implementation(live)
        self._tensors: Mapping[str, torch.Tensor] = {}
        self._rounding: Mapping[str, torch.dtype] = {}
        units = slots_by_unit(self.model)
        self._outside_blocks = units.pop(self.model)
        for block, slots in units.items():
            substitute_in_forward(block, slots, self._borrow)

    @torch.no_grad()
    def logits(
        self, paths: Paths, batch: MicroBatch, rounding: Mapping[str, torch.dtype] | None = None
    ) -> torch.Tensor:
        """`rounding` names the parameters to round first, each to its type."""
        self._tensors, self._rounding = structure.tensors(self._live), rounding or {}
        for name, _ in list(self.model.named_buffers(remove_duplicate=False)):
            owner, _, attribute = name.rpartition(".")
            if (buffer := self._tensors.get(structure.plain_name(name))) is not None:
                setattr(self.model.get_submodule(owner), attribute, buffer.clone())
        with ExitStack() as stack:
            # Each name is borrowed by itself, so that a tie which broke in the live model shows here too.
            stack.enter_context(substituted(self._outside_blocks, self._borrow, keep_ties=False))
            stack.enter_context(torch.backends.cudnn.flags(allow_tf32=False))
            if paths.packed:
                stack.callback(self.model.set_attn_implementation, self._own_attention)
                attention.install(self.model)
            return forward.logits(self.model, paths, batch)

    @contextmanager
    def noisy(self, dtype: torch.dtype) -> Iterator[None]:
        """Disturb the output of every layer about as much as computing it in `dtype` would.

        How far that moves the result is the yardstick for any comparison of two ways to compute it.
        """
        generator = torch.Generator(self.device).manual_seed(0)
        products = set(structure.linear_layers(self.model).values())

        def disturb(module: nn.Module, args: Any, output: Any) -> Any:
            if not (isinstance(output, torch.Tensor) and output.is_floating_point()):
                return None
            size = torch.finfo(dtype).eps / 2
            if module in products:  # summed in fp32, where the error grows with the root of the number of terms
                size += torch.finfo(torch.float32).eps * args[0].shape[-1] ** 0.5 / 8
            size = max(size, torch.finfo(torch.float32).eps)  # anything less would itself be rounded away
            return output + output * torch.empty_like(output).uniform_(-size, size, generator=generator)

        with self.hooked(
            disturb, *(module for module in self.model.modules() if not any(True for _ in module.children()))
        ):
            yield

    @contextmanager
    def hooked(self, hook: Callable[[nn.Module, Any, Any], Any], *modules: nn.Module) -> Iterator[None]:
        """A temporary forward hook on some of the mirror's modules."""
        with ExitStack() as stack:
            for module in modules:
                stack.enter_context(module.register_forward_hook(hook))
            yield

    def _borrow(self, name: str, _: torch.Tensor) -> torch.Tensor:
        tensor = whole(self._tensors[name])
        return tensor.to(self._rounding.get(name, tensor.dtype)).float() if tensor.is_floating_point() else tensor
