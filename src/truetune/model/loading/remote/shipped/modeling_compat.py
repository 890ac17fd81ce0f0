"""Lets a model that was written for transformers 4 load correctly in transformers 5. The old files are unchanged.

transformers 5 builds a model on the meta device, and expects `_init_weights` to compute its buffers afterwards. Old
code computes them in `__init__`, and declares its ties in another way or not at all.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel


class AsInVersion4:
    """Comes before the old class among the bases."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        is_loading = torch.empty(0).is_meta
        with weightless() if is_loading else nullcontext():
            super().__init__(*args, **kwargs)
            if "all_tied_weights_keys" not in vars(self):
                self.post_init()
        if is_loading:
            drop_weights(self)
        self._tied_weights_keys = _tie(self)
        self.all_tied_weights_keys = dict(self._tied_weights_keys)
        stored = self.state_dict().keys()
        self._computed = {name: b for name, b in self.named_buffers(remove_duplicate=False) if name not in stored}
        for module in self.modules():
            vars(module).pop("_is_hf_initialized", None)

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> dict[str, str]:
        return dict(vars(self).get("_tied_weights_keys") or {})

    def initialize_weights(self: Any) -> None:
        """Called after loading, when the buffers that no file holds are blank."""
        for name, computed in vars(self).pop("_computed", {}).items():
            owner, _, attribute = name.rpartition(".")
            restored = computed.to(self.get_buffer(name).device)
            restored._is_hf_initialized = True  # or transformers would initialise its module's loaded weights anew
            setattr(self.get_submodule(owner), attribute, restored)
        super().initialize_weights()  # type: ignore[misc]


def mend_old_classes(package: str) -> None:
    """What the inner models need too. Touches the model's own modules, and nothing of transformers."""
    for module in [module for name, module in sys.modules.items() if name.startswith(f"{package}.")]:
        if isinstance(formulas := vars(module).get("ROPE_INIT_FUNCTIONS"), dict):
            vars(module)["ROPE_INIT_FUNCTIONS"] = {"default": _plain_rotary, **formulas}
        for cls in vars(module).values():
            if isinstance(cls, type) and issubclass(cls, PreTrainedModel) and cls.__module__ == module.__name__:
                _mend(cls)


def _mend(cls: Any) -> None:
    cls.all_tied_weights_keys = {}
    cls.get_correct_attn_implementation = _own_or_known_attention
    if not isinstance(cls._tied_weights_keys, dict):
        cls._tied_weights_keys = None
    if (old := vars(cls).get("tie_weights")) and len(inspect.signature(old).parameters) == 1:
        cls._tie_weights = old
        del cls.tie_weights


def _own_or_known_attention(self: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
    if requested_attention and requested_attention == getattr(self.config, "attn_implementation", None):
        return requested_attention
    return PreTrainedModel.get_correct_attn_implementation(self, requested_attention, *args, **kwargs)


def _plain_rotary(config: Any, device: Any = None, **_: Any) -> tuple[torch.Tensor, float]:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    size = int(size * getattr(config, "partial_rotary_factor", 1.0))
    return 1.0 / config.rope_theta ** (torch.arange(0, size, 2, device=device).float() / size), 1.0


def _tie(model: Any) -> dict[str, str]:
    """Ties as transformers 4 did. Returns each repeated name with the first name of its parameter."""
    for module in model.modules():
        if hasattr(module, "_tie_weights"):
            module._tie_weights()
    if getattr(model.config, "tie_word_embeddings", False) and (head := model.get_output_embeddings()) is not None:
        embedding = model.get_input_embeddings().weight
        if head.weight.shape == embedding.shape:
            head.weight = embedding
    declared = type(model)._tied_weights_keys and PreTrainedModel.get_expanded_tied_weights_keys(model)
    first: dict[int, str] = {}
    names = {name: first.setdefault(id(p), name) for name, p in model.named_parameters(remove_duplicate=False)}
    ties = {name: source for name, source in names.items() if name != source}
    for name, source in (declared or {}).items():
        if names[name] != names[source]:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(source))
            ties[name] = source
    return ties


@contextmanager
def weightless() -> Iterator[None]:
    """A constructor runs as on the CPU, but each weight matrix goes to the meta device as soon as it is made."""
    made = WeakIdKeyDictionary()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta or parameter.ndim < 2:
            return None
        return made.setdefault(parameter, _meta(parameter))

    with torch.device("cpu"), _Unmoved(), register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def drop_weights(model: nn.Module) -> None:
    """Those that `weightless` leaves, since a constructor may read them."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if not parameter.is_meta:
                setattr(module, name, made.setdefault(parameter, _meta(parameter)))


def _meta(parameter: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(torch.empty_strided(parameter.shape, parameter.stride(), dtype=parameter.dtype, device="meta"),
                        parameter.requires_grad)  # fmt: skip


class _Unmoved(TorchFunctionMode):
    """A meta tensor stays one, wherever it is sent. A tensor that is made or sent beside one is real."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.Tensor.cpu, torch.Tensor.cuda) and args[0].is_meta:
            return args[0]
        if function is torch.Tensor.to:
            given = [getattr(value, "dtype", value) for value in (*args[1:], *kwargs.values())]
            places = [getattr(value, "device", value) for value in (*args[1:], *kwargs.values())]
            if args[0].is_meta or torch.device("meta") in places:
                return args[0].to(next((value for value in given if isinstance(value, torch.dtype)), args[0].dtype))
        if kwargs.get("device") == torch.device("meta"):
            kwargs = {**kwargs, "device": "cpu"}
        return function(*args, **kwargs)
