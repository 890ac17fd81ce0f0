"""Start-up probes: each fast path is compared with the model's own forward pass before it is used."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from truetune.data.batching.batch import collate
from truetune.data.samples import Sample
from truetune.errors import BadInput, count, join_names
from truetune.model import structure, vision
from truetune.model.checks import baselines
from truetune.model.checks.logit_comparer import Baseline, LogitComparer, excess
from truetune.model.checks.reference_model import ReferenceModel
from truetune.model.forward import balance as balancing
from truetune.model.forward import forward
from truetune.model.forward.balance import Balance
from truetune.model.forward.forward import FastPaths
from truetune.model.forward.head import Head
from truetune.model.forward.kernels.choice import Kernels
from truetune.model.loading.source import pad_token
from truetune.model.lora import lora
from truetune.model.noise import hooked

SHARING_IS_OFF = "Sharing is off, so a prompt that samples have in common is computed for each"
_SHORT = 12
# Config keys that hold a length at which a model may begin to behave differently.
_THRESHOLD = re.compile("window|chunk|position|floor|topk|block_size|seq_len|length|budget|context")


@dataclass(frozen=True)
class MaxLengths:
    """The lengths that training will see."""

    sample: int
    row: int
    images: Sequence[Sample] = ()  # real samples that have some


class FastPathChecks:
    """Every rank runs them alike."""

    def __init__(
        self,
        reference_model: ReferenceModel,
        first_error: Callable[[str | None], str | None],
        note: Callable[[str], None],
        can_recover: bool = False,
    ) -> None:
        self.comparer = LogitComparer(reference_model, first_error, can_recover)
        self._reference_model, self._note = reference_model, note
        self._with_images: list[Baseline] = []

    def choose_paths(self, max_lengths: MaxLengths, packing: str | bool) -> FastPaths:
        sample = self.comparer.sample(min(_SHORT, max_lengths.sample))
        adapters, called = lora.adapted_layers(self._reference_model.model), set[nn.Module]()
        with hooked(lambda module, *_: called.add(module), adapters.values()):
            own = baselines.of_text(self.comparer, sample)
            self._with_images = baselines.of_images(self.comparer, max_lengths.images, own.limit)
        if idle := [name for name, layer in adapters.items() if layer not in called]:
            self._note(
                f"{count(len(idle), 'adapter')} may learn nothing: the model did not call {join_names(idle, 3)}."
            )
        paths = FastPaths()

        def fit_head() -> str | None:
            nonlocal paths
            paths = FastPaths(head=self._measure_head(sample))
            return own.excess(self.comparer.logits(paths, [sample]), "its logits are not a linear layer's")

        if fault := self.comparer.attempt(fit_head):
            self._note(f"The chunked loss is off, so full logits are computed: {fault}.")
            paths = FastPaths()
        paths = self._choose_batching(paths, max_lengths, packing, sample, own.limit)
        baselines.require_unchanged(self.comparer, own)
        return paths

    def require_balance(self, paths: FastPaths, balance: Balance, max_lengths: MaxLengths) -> None:
        """In a batch, each sample has to get the balancing loss that it gets alone, which is the model's own."""
        samples = [self.comparer.sample(min(length, max_lengths.sample)) for length in (_SHORT, _SHORT - 1)]
        samples += [self.comparer.sibling(samples[-1])] * paths.shared

        def losses(paths: FastPaths, samples: Sequence[Sample]) -> tuple[torch.Tensor, Any]:
            batch = collate(samples, self._reference_model.device, paths.form)
            with self._reference_model.on(paths) as model:
                output = forward.call(model, paths, batch, output_router_logits=True)
            if not (routers := getattr(output, "router_logits", None)):
                raise NotImplementedError("its forward pass returns no router_logits")
            tallies = [balancing.tally(logits, balancing.membership(batch), balance) for logits in routers]
            return balancing.losses(torch.stack(tallies).sum(0), balance), getattr(output, "aux_loss", None)

        def compare() -> str | None:
            alone, own = zip(*(losses(FastPaths(), [sample]) for sample in samples), strict=True)
            if isinstance(own[0], torch.Tensor) and not torch.allclose(own[0], alone[0], rtol=1e-4):
                return f"its own aux_loss has another formula ({own[0].item():.4g}, not {alone[0].item():.4g})"
            together = torch.cat(alone) if paths.batching == "single" else losses(paths, samples)[0]
            return None if torch.allclose(together, torch.cat(alone), rtol=1e-4) else "it would depend on the batch"

        if fault := self.comparer.attempt(compare):
            raise BadInput(
                f"The balancing loss does not work with this model: {fault}. "
                "Set train.balancing_loss to 0 to train without it."
            )

    def across_thresholds(self, max_lengths: MaxLengths, paths: FastPaths) -> list[Sample]:
        """New samples for one micro-batch, of which the first is past every threshold that the data reaches."""
        lengths = [self._past_thresholds(max_lengths.sample), min(_SHORT - 1, max_lengths.sample)]
        first, *others = [self.comparer.sample(length) for length in lengths[: 1 if paths.batching == "single" else 2]]
        return [first, *[self.comparer.sibling(first)] * paths.shared, *others]

    def _past_thresholds(self, length: int) -> int:
        thresholds = _thresholds(self._reference_model.model.config.to_dict())
        return min(length, max([_SHORT, *(value for value in thresholds if value < length)]) + _SHORT)

    def _choose_batching(
        self, paths: FastPaths, max_lengths: MaxLengths, packing: str | bool, short: Sample, limit: float
    ) -> FastPaths:
        packed = replace(paths, kernel=Kernels(), packed=True)
        padded = replace(paths, pad=pad_token(self._reference_model.model.config))
        shared = replace(packed, by_position=True, shared=True)
        if max_lengths.images:  # samples whose tokens begin alike may show different things
            packed = replace(packed, by_position=True, positions=vision.positions(self._reference_model.model))
        if packing is not False:
            unshared = None
            if not max_lengths.images and not (
                unshared := self.comparer.attempt(lambda: self._batch_fault(shared, max_lengths, short, limit))
            ):
                return shared
            if not (fault := self.comparer.attempt(lambda: self._batch_fault(packed, max_lengths, short, limit))):
                if unshared:
                    self._note(f"{SHARING_IS_OFF}: {unshared}.")
                return packed
            if packing is True:
                raise BadInput(f"data.packing is true, but packing does not pass its check: {fault}. Set it to auto.")
        if other := self.comparer.attempt(lambda: self._batch_fault(padded, max_lengths, short, limit)):
            self._note(f"Packing and padding are off, so samples run one at a time: {other}.")
            return paths
        if packing is not False:
            self._note(f"Packing is off, so samples of similar length are padded to one batch: {fault}.")
        if (
            self._reference_model.device.type == "cuda"
        ):  # a GPU has kernels for the masks, sinks and caps that SDPA lacks
            with_kernel = replace(padded, kernel=Kernels())
            if not self.comparer.attempt(lambda: self._batch_fault(with_kernel, max_lengths, short, limit)):
                return with_kernel
        return padded

    def _measure_head(self, sample: Sample) -> Head:
        """Put known values in the place of the output layer's result, and see what the model makes of them."""
        layer = self._reference_model.model.get_output_embeddings()
        if type(layer) is not nn.Linear:
            raise NotImplementedError("its output layer is adapted, or is not a plain linear one")
        known = torch.linspace(-200, 200, layer.out_features, device=self._reference_model.device)
        known[:2] = torch.tensor([2.0**-20, 2.0**60])
        # What the model does next must not depend on anything that is trained, such as the norm of a weight.
        with self._reference_model.running() as model, ExitStack() as stack:
            stack.enter_context(hooked(lambda _, __, output: known.expand_as(output).clone(), [layer]))
            stack.enter_context(hooked(lambda _, __, output: _without_history(output), structure.blocks(model)))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: known))  # keeps none
            result = forward.logits(model, FastPaths(), collate([sample], self._reference_model.device))[0]
        if result.requires_grad:
            raise NotImplementedError("what it does to its logits depends on values that are trained")
        tiny, huge = result[:2].tolist()
        head = Head(tiny * 2.0**20, huge if huge < 2.0**30 else None)
        if result.shape != known.shape or not torch.allclose(head.finish(known), result, rtol=1e-5, atol=1e-6):
            raise NotImplementedError("it does more to its logits than scale and cap them")
        return head

    def _batch_fault(self, paths: FastPaths, max_lengths: MaxLengths, short: Sample, limit: float) -> str | None:
        """A long sample with short ones, in a batch that crosses every threshold that training will cross."""
        # Only a sample that is longer gives the short one padding.
        long = self.comparer.sample(self._past_thresholds(max_lengths.sample))
        short = short if len(short) < len(long) else self.comparer.sample(max(2, len(long) // 2))
        missing = max(0, self._past_thresholds(max_lengths.row) - len(long)) * paths.packed
        fillers = [self.comparer.sample(len(short), scored=0) for _ in range(math.ceil(missing / len(short)))]
        single = FastPaths(paths.head)

        # A leak can be fainter than rounding and still spoil the gradients. NaN is never faint.
        def poison(module: nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
            places = torch.arange(len(short), device=output.device)
            return output.flatten(0, 1).index_fill(0, places, math.nan).view_as(output)

        with hooked(poison, [structure.embedding(self._reference_model.model)]):
            if self.comparer.logits(paths, [short, self.comparer.sample(len(short))])[short.targets :].isnan().any():
                return "a sample would see the one before it"

        longs = [long, *[self.comparer.sibling(long)] * paths.shared]
        together = self.comparer.logits(paths, [*longs, *fillers, short]).split([s.targets for s in (*longs, short)])
        alone = [self.comparer.logits(single, [sample]) for sample in (*longs, short)]
        limits = [max(limit, self.comparer.limit(single, long, alone[0]))] * len(longs) + [limit]
        what = "a sample's logits would depend on the others in its batch"
        faults = [excess(*figures, what) for figures in zip(together, alone, limits, strict=True)]
        return next(filter(None, reversed(faults)), None) or self._image_fault(paths, short)

    def _image_fault(self, paths: FastPaths, text: Sample) -> str | None:
        """Samples with images on both sides of one without."""
        if not self._with_images:
            return None
        first, *others = self._with_images
        cases = [
            first,
            Baseline(text, self.comparer.logits(FastPaths(paths.head), [text]), first.limit),
            *(others or [first]),
        ]
        together = self.comparer.logits(paths, [case.sample for case in cases]).split(
            [len(case.logits) for case in cases]
        )
        what = "with images, a sample's logits would depend on the others in its batch"
        return next(filter(None, (case.excess(found, what) for case, found in zip(cases, together, strict=True))), None)


def _without_history(output: Any) -> Any:
    """Return a block's output with a new graph. The old one would keep the block's borrowed weights in memory."""
    if type(output) is tuple:
        return tuple(map(_without_history, output))
    if isinstance(output, torch.Tensor) and output.requires_grad:
        return output.detach().requires_grad_().clone()  # a leaf could not be changed in place
    return output


def _thresholds(config: Any, key: str = "") -> Iterator[int]:
    if isinstance(config, dict):
        for name, value in config.items():
            yield from _thresholds(value, str(name))
    elif isinstance(config, list):
        for value in config:
            yield from _thresholds(value, key)
    elif type(config) is int and _THRESHOLD.search(key):
        yield config
