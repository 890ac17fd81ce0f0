"""The arithmetic of a layout: whether it divides the ranks and the model, and which others would."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from truetune.errors import count
from truetune.model import structure
from truetune.model.structure import Model
from truetune.parallel.refusal import LayoutRefused
from truetune.recipe.schema import ParallelAxes, fewest_ranks

_DEFAULTS = {key: axis.default for key, axis in ParallelAxes.model_fields.items()}
_KEYS = tuple(_DEFAULTS)
SPLITTING = ("tensor", "pipeline", "context", "expert")
_SUGGESTIONS = 3
# torch allocates what a schedule will receive in advance. So one schedule takes at most this many micro-batches for
# each pipeline rank, and a longer step is several.
ROUNDS = 8
HEAD_COUNT = re.compile(r"(n|num)_(\w+_)?heads?")  # the attributes in which attention keeps one


class Layout(ParallelAxes):
    """The recipe's parallel axes, on a given number of ranks."""

    ranks: int = 1

    def __init__(self, ranks: int = 1, **axes: Any) -> None:
        axes["ranks"] = ranks
        super().__init__(**axes)

    @staticmethod
    def of(parallel: ParallelAxes, ranks: int) -> "Layout":
        """Return the layout that a recipe's `parallel` section asks for."""
        return Layout(ranks, **{key: getattr(parallel, key) for key in _KEYS})

    def replace(self, **changes: int) -> "Layout":
        """Return a copy with those fields changed."""
        return self.model_copy(update=changes)

    @property
    def data(self) -> int:
        """How many groups of ranks work on different samples."""
        return self.ranks // (self.tensor * self.pipeline * self.context)

    @property
    def shards(self) -> int:
        """The size of FSDP2's groups. Ranks that share a row hold the same weights, so they count too."""
        return self.data // self.replicas * self.context

    @property
    def stages(self) -> int:
        return self.pipeline * self.virtual_stages

    @property
    def splits_the_model(self) -> bool:
        return any(getattr(self, axis) > 1 for axis in SPLITTING)

    @property
    def cuts_blocks(self) -> bool:
        """Whether ranks communicate outside attention within a block."""
        return max(self.tensor, self.expert) > 1

    @property
    def model_parts(self) -> int:
        """Into how many the weights are cut before FSDP2 shards them."""
        return self.tensor * self.pipeline

    @property
    def residual_share(self) -> float:
        """Of the hidden states between all layers, what a rank keeps for each token of a micro-batch.

        A stage has fewer layers, but that many more micro-batches under way, and interleaving starts them earlier.
        """
        return (
            (1 + (self.virtual_stages > 1) / self.virtual_stages) / self.context / (self.tensor if self.sequence else 1)
        )

    @property
    def activation_share(self) -> float:
        """Return `residual_share` for activations inside the layers, of which about a third are hidden states."""
        within = self.replace(sequence=True).residual_share
        return (self.residual_share + 2 * within) / 3

    @property
    def buffered_states(self) -> float:
        """How many hidden states and gradients of them a rank has buffers for, for each token of a micro-batch."""
        return 2 * ROUNDS * self.stages / self.context / (self.tensor if self.sequence else 1) * (self.pipeline > 1)

    @property
    def fewest_ranks(self) -> int:
        """Return the fewest ranks that these axes run on."""
        return fewest_ranks(self)

    def as_keys(self) -> dict[str, int]:
        return {f"parallel.{key}": getattr(self, key) for key in _KEYS}

    def shallower(self, layers: int) -> "Layout":
        """Return the layout with at most `layers` pipeline stages."""
        pipeline = max(n for n in range(1, min(layers, self.pipeline) + 1) if self.pipeline % n == 0)
        stages = min(self.virtual_stages, layers // pipeline) if pipeline > 1 else 1
        return self.replace(pipeline=pipeline, virtual_stages=stages)

    def micro_batch_tokens(self, enough: int, step_tokens: int) -> int:
        """A size past which nothing gets faster, given `enough` for one device. A pipeline wants many micro-batches."""
        enough *= self.context
        return (
            enough
            if self.pipeline == 1
            else min(enough, max(enough // 8, step_tokens // (4 * self.pipeline * self.data)))
        )

    def without(self, key: str) -> "Layout":
        """Return the layout with that key at its default. The ranks that this frees go to data parallelism."""
        dependent: dict[str, dict[str, int]] = {"tensor": {"sequence": False}, "pipeline": {"virtual_stages": 1}}
        return self.replace(**{key: _DEFAULTS[key]}, **dependent.get(key, {}))

    def __str__(self) -> str:
        used = [(key, getattr(self, key)) for key in _KEYS if getattr(self, key) != _DEFAULTS[key]]
        words = [key if value is True else f"{key} {value}" for key, value in used]
        if self.data > 1 or not words:
            words.insert(0, f"data {self.data}")
        return ", ".join(words)


@dataclass(frozen=True)
class Sizes:
    """What a model offers to be divided."""

    heads: set[int] = field(default_factory=set)  # of queries, in any layer
    other_heads: set[int] = field(default_factory=set)  # of keys and values
    layers: int = 0
    experts: set[int] = field(default_factory=set)

    @staticmethod
    def of(model: Model) -> "Sizes":
        configs, layers = structure.layer_configs(model.config), structure.layer_list(model)
        heads = {getattr(config, "num_attention_heads", None) for config in configs}
        others = {getattr(config, "num_key_value_heads", None) for config in configs}
        for module in model.get_submodule(layers).modules() if layers else ():
            if "head_dim" in vars(module):  # remote code may keep the counts nowhere else
                others |= {value for name, value in vars(module).items() if HEAD_COUNT.fullmatch(name)}
        return Sizes(
            {number for number in heads if isinstance(number, int) and number},
            {number for number in others - heads if isinstance(number, int) and number},
            len(model.get_submodule(layers)) if layers else 0,
            {module.num_experts for module in structure.expert_modules(model).values()},
        )


def check_layout(layout: Layout, model: Model) -> None:
    if layout != Layout(layout.ranks) and (fault := _fault(layout, sizes := Sizes.of(model))):
        raise refusal(fault, layout, sizes)


def possible_layouts(ranks: int, model: Model, most_tensor: int) -> list[Layout]:
    """Return the layouts that divide the model. Tensor parallelism always has `sequence`, which saves memory."""
    sizes = Sizes.of(model)
    every_axis = Layout(ranks, replicas=2, tensor=2, sequence=True, pipeline=2, virtual_stages=2, context=2)
    if sizes.experts:
        every_axis = every_axis.replace(expert=2)
    found = set(_layouts(every_axis))
    wanted = (own for own in found if own.tensor <= most_tensor and own.sequence == (own.tensor > 1))
    return sorted((layout for layout in wanted if layout == Layout(ranks) or not _fault(layout, sizes)), key=str)


def refusal(fault: str, layout: Layout, sizes: Sizes, without: str | None = None) -> LayoutRefused:
    """`without` names a key that the model does not take at any size."""
    options = [other for other in _layouts(layout) if not (without and other != other.without(without))]
    options = sorted((other for other in options if not _fault(other, sizes)), key=lambda o: _distance(o, layout))
    lines = [f"{_flags(other, layout)}  ({other})" for other in options[:_SUGGESTIONS]]
    unit = layout.fewest_ranks
    if not without and not _fault(layout.replace(ranks=unit), sizes):
        lines.append(f"or the same layout on a multiple of {count(unit, 'rank')}")
    advice = "".join(f"\n  {line}" for line in lines)
    return LayoutRefused(f"{fault}. On {count(layout.ranks, 'rank')}, try:{advice}")


def _fault(layout: Layout, sizes: Sizes) -> str | None:
    factors = {key: size for key in ("replicas", "tensor", "pipeline", "context") if (size := getattr(layout, key)) > 1}
    if layout.ranks % math.prod(factors.values()):
        named = " x ".join(f"parallel.{key} {size}" for key, size in factors.items())
        return f"{named} does not divide {count(layout.ranks, 'rank')}"
    if layout.shards % layout.expert:
        return f"parallel.expert {layout.expert} does not divide the {count(layout.shards, 'rank')} left for sharding"
    for kind, numbers in (("attention head", sizes.heads), ("key-value head", sizes.other_heads)):
        if odd := [number for number in sorted(numbers) if number % layout.tensor]:
            return f"parallel.tensor {layout.tensor} does not divide the model's {count(odd[0], kind)}"
    if layout.context > 1 and not sizes.heads:
        return "parallel.context divides attention by its heads, and the model's config names none"
    if layout.context > 1 and (heads := min(sizes.heads) // layout.tensor) < layout.context:
        each = " on each rank of parallel.tensor" * (layout.tensor > 1)
        return f"parallel.context {layout.context} is more than the model's {count(heads, 'attention head')}{each}"
    if layout.pipeline > 1 and sizes.layers < layout.stages:
        return f"parallel.pipeline has {layout.stages} stages, but the model has {count(sizes.layers, 'layer')}"
    if layout.expert > 1 and not sizes.experts:
        return "parallel.expert is set, but the model has no experts behind transformers' interface for them"
    if odd := [number for number in sorted(sizes.experts) if number % layout.expert]:
        return f"parallel.expert {layout.expert} does not divide the model's {count(odd[0], 'expert')}"
    return None


def _layouts(wanted: Layout) -> Iterator[Layout]:
    """Those on the same ranks that use no other axes."""
    keys = [key for key in _KEYS if key not in ("sequence", "virtual_stages") and getattr(wanted, key) > 1]
    divisors = [number for number in range(1, wanted.ranks + 1) if wanted.ranks % number == 0]
    found: list[dict[str, int]] = [{}]
    for key in keys:
        found = [
            sizes | {key: size} for sizes in found for size in divisors if _divides(sizes | {key: size}, wanted.ranks)
        ]
    for sizes in found:
        layout = wanted.replace(**sizes)
        for key in ("tensor", "pipeline"):
            layout = layout.without(key) if getattr(layout, key) == 1 else layout
        yield from {layout, layout.without("virtual_stages"), layout.without("sequence")}


def _divides(sizes: dict[str, int], ranks: int) -> bool:
    """Experts may lie on the ranks that share a row."""
    product = math.prod(sizes.values())
    return not any(ranks % (product // sizes.get(key, 1)) for key in ("expert", "context"))


def _distance(layout: Layout, wanted: Layout) -> tuple[int, float, str]:
    pairs = [(getattr(layout, key), getattr(wanted, key)) for key in _KEYS]
    return sum(a != b for a, b in pairs), sum(abs(math.log((a or 0.5) / (b or 0.5))) for a, b in pairs), str(layout)


def _flags(layout: Layout, wanted: Layout) -> str:
    changed = [key for key in _KEYS if getattr(layout, key) != getattr(wanted, key)]
    return " ".join(f"--parallel.{key} {str(getattr(layout, key)).lower()}" for key in changed)
