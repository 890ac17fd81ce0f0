"""LoRA on routed experts. peft adds each update to a copy of the whole stack, and so needs that copy's gradient.

Here the experts' own code runs on the frozen stacks, and each of its grouped products gets a low-rank one beside it.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import ParamWrapper
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from truetune.model import hooks, structure
from truetune.model.forward.compiled import never_compiled
from truetune.model.forward.fused import grouped
from truetune.model.forward.fused.probe import ROWS, Values
from truetune.model.hooks import Slot, slots_of, substituted
from truetune.model.structure import Model

_ALIGNMENT = 16  # bytes, of every stride in a grouped product


class Update(NamedTuple):
    """`left @ right`, for each expert."""

    left: torch.Tensor
    right: torch.Tensor


class Experts:
    """Takes the place of a module's `forward`, and of its adapters' too."""

    def __init__(self, module: Any, adapters: Mapping[str, Any]) -> None:
        self.module, self.adapters = module, adapters
        self.is_low_rank = False
        self.piece: Callable[[torch.Tensor], torch.Tensor] = torch.atleast_1d  # the experts that this rank has

    @staticmethod
    def of(model: Model, name: str) -> "Experts":
        """For one of `structure.expert_modules`."""
        module = model.get_submodule(name)
        if not isinstance(getattr(module.forward, "__self__", None), Experts):
            adapters, outer = {}, model.get_submodule(structure.plain_name(name))
            while isinstance(outer, ParamWrapper):
                adapters[outer.parameter_name] = outer
                outer.forward = outer.base_layer.__call__
                outer = outer.base_layer
            module.forward = Experts(module, adapters).__call__
        return module.forward.__self__

    @never_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        updates = {}
        for key, adapter in self.adapters.items():
            left, right, scaling = adapter.get_delta_factors("default")
            updates[key] = Update(self.piece(left) * scaling, self.piece(right))
        inputs = hooks.among(args, kwargs)
        with grouped.OffsetsReadOnce() if grouped.needs_loop(inputs.device, inputs.dtype) else nullcontext():
            result = _beside(self.module, updates, *args, **kwargs) if self.is_low_rank else None
            return _merged(self.module, updates, *args, **kwargs) if result is None else result

    def fault(self, device: torch.device) -> str | None:
        """Tried on a twin with two experts."""
        values, twin = Values(device), copy.copy(self.module)
        twin.num_experts = 2
        stacks = {key: values.constant(2, *p.shape[1:]) / p.shape[-1] ** 0.5 for key, p in twin.named_parameters()}
        sides = {key: stacks[key].shape[1:] for key in self.adapters}
        updates = {
            key: Update(values.leaf(2, a, 3) / a**0.5, values.leaf(2, 3, b) / 3) for key, (a, b) in sides.items()
        }
        width = stacks["gate_up_proj" if twin.has_gate else "up_proj"].shape[1 if twin.is_transposed else 2]
        chosen = torch.arange(ROWS, device=device)[:, None] % 2
        inputs = (values.leaf(ROWS, width), chosen, values.leaf(ROWS, 1))

        def beside() -> Any:
            if (result := _beside(twin, updates, *inputs)) is None:
                raise NotImplementedError("they use no grouped products")
            return result

        with substituted(slots_of(twin), lambda key, _: stacks[key]):
            return values.fault(lambda: _merged(twin, updates, *inputs), beside)


def _merged(module: Any, updates: Mapping[str, Update], *args: Any, **kwargs: Any) -> Any:
    slots = [Slot(key, module, key) for key in updates]
    with substituted(slots, lambda key, stack: torch.baddbmm(stack, *(t.to(stack.dtype) for t in updates[key]))):
        return type(module).forward(module, *args, **kwargs)


def _beside(module: Any, updates: Mapping[str, Update], *args: Any, **kwargs: Any) -> Any:
    """None if the module's code has used a stack in some other way, which transformers decides call by call."""
    with _Beside({key: (getattr(module, key), update) for key, update in updates.items()}) as mode:
        result = type(module).forward(module, *args, **kwargs)
    return result if mode.applied == updates.keys() else None


class _Beside(TorchFunctionMode):
    def __init__(self, stacks: Mapping[str, tuple[torch.Tensor, Update]]) -> None:
        super().__init__()
        self.applied: set[str] = set()
        self._known = {id(stack): (stack, key, update) for key, (stack, update) in stacks.items()}

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        if function is torch.Tensor.transpose and id(args[0]) in self._known and {a % 3 for a in args[1:]} == {1, 2}:
            _, key, (left, right) = self._known[id(args[0])]
            self._known[id(result)] = (result, key, Update(right.mT, left.mT))
        elif "grouped_mm" in getattr(function, "__name__", "") and id(args[1]) in self._known:
            stack, key, (left, right) = self._known[id(args[1])]
            missing = -left.shape[2] % (_ALIGNMENT // stack.itemsize)
            left, right = functional.pad(left, (0, missing)), functional.pad(right, (0, 0, 0, missing))
            low = function(args[0], left.to(stack.dtype).contiguous(), *args[2:], **kwargs)
            result = result.add_(function(low, right.to(stack.dtype).contiguous(), *args[2:], **kwargs))
            self.applied.add(key)
        return result
