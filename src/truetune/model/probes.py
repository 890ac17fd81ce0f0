"""Start-up probes: each fast path is compared with the model's own forward pass before it is used."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from truetune.data.batch import collate
from truetune.data.samples import IGNORE, Sample
from truetune.errors import BadInput, brief, count, some
from truetune.model import balance as balancing
from truetune.model import forward, lora, structure, varlen, vision
from truetune.model.balance import Balance
from truetune.model.forward import Paths
from truetune.model.head import Head
from truetune.model.mirror import Mirror
from truetune.model.noise import NOISE_FACTOR, hooked
from truetune.model.source import pad_token, vocabulary
from truetune.private import torch as private_torch

SHARING_IS_OFF = "Sharing is off, so a prompt that samples have in common is computed for each"
_SHORT = 12
_SCORED = 12
# Config keys that hold a length at which a model may begin to behave differently.
_THRESHOLD = re.compile("window|chunk|position|floor|topk|block_size|seq_len|length|budget|context")


@dataclass(frozen=True)
class Reach:
    """The lengths that training will see."""

    sample: int
    row: int
    images: Sequence[Sample] = ()  # real samples that have some


class Probes:
    """Every rank runs them alike. `agree` turns one rank's objection into that of all."""

    def __init__(self, mirror: Mirror, agree: Callable[[str | None], str | None], note: Callable[[str], None]) -> None:
        self._mirror = mirror
        self._agree = agree
        self._note = note
        self._random = np.random.default_rng(0)
        self._with_images: list[tuple[Sample, torch.Tensor, float]] = []  # each with its own logits, and their limit

    def choose_paths(self, reach: Reach, packing: str | bool, dtype: torch.dtype) -> Paths:
        sample = self._sample(min(_SHORT, reach.sample))
        adapters, called = lora.adapted_layers(self._mirror.model), set[nn.Module]()
        with hooked(lambda module, *_: called.add(module), adapters.values()):
            own, limit = self._baseline(sample)
            for real in reach.images:
                self._with_images.append(self._image_baseline(_scored_at_its_end(real), limit))
        if idle := [name for name, layer in adapters.items() if layer not in called]:
            self._note(f"{count(len(idle), 'adapter')} may learn nothing: the model did not call {some(idle, 3)}.")
        paths = Paths()

        def fit_head() -> str | None:
            nonlocal paths
            paths = Paths(head=self._measure_head(sample))
            return _excess(self._logits(paths, [sample]), own, limit, "its logits are not a linear layer's")

        if fault := self.attempt(fit_head):
            self._note(f"The chunked loss is off, so full logits are computed: {fault}.")
            paths = Paths()
        paths = self._choose_batching(paths, reach, packing, sample, limit)
        # The long probes have run by now.
        if fault := self._agree(_excess(self._logits(Paths(), [sample]), own, limit, "the same tokens give others")):
            raise BadInput(f"The model's logits depend on its earlier inputs, and so on the layout: {fault}.")
        return self._choose_kernel(paths, dtype) if paths.packed else paths

    def require_balance(self, paths: Paths, balance: Balance, reach: Reach) -> None:
        """In a batch, each sample has to get the balancing loss that it gets alone, which is the model's own."""
        samples = [self._sample(min(length, reach.sample)) for length in (_SHORT, _SHORT - 1)]
        samples += [self._sibling(samples[-1])] * paths.shared

        def losses(paths: Paths, samples: Sequence[Sample]) -> tuple[torch.Tensor, Any]:
            batch = collate(samples, self._mirror.device, paths.form)
            with self._mirror.on(paths) as model:
                output = forward.call(model, paths, batch, output_router_logits=True)
            if not (routers := getattr(output, "router_logits", None)):
                raise NotImplementedError("its forward pass returns no router_logits")
            tallies = [balancing.tally(logits, balancing.membership(batch), balance) for logits in routers]
            return balancing.losses(torch.stack(tallies).sum(0), balance), getattr(output, "aux_loss", None)

        def compare() -> str | None:
            alone, own = zip(*(losses(Paths(), [sample]) for sample in samples), strict=True)
            if isinstance(own[0], torch.Tensor) and not torch.allclose(own[0], alone[0], rtol=1e-4):
                return f"its own aux_loss has another formula ({own[0].item():.4g}, not {alone[0].item():.4g})"
            together = torch.cat(alone) if paths.batching == "single" else losses(paths, samples)[0]
            return None if torch.allclose(together, torch.cat(alone), rtol=1e-4) else "it would depend on the batch"

        if fault := self.attempt(compare):
            raise BadInput(f"train.balancing_loss does not work with this model: {fault}.")

    def across_thresholds(self, reach: Reach, paths: Paths) -> list[Sample]:
        """New samples for one micro-batch, of which the first is past every threshold that the data reaches."""
        lengths = [self._past_thresholds(reach.sample), min(_SHORT - 1, reach.sample)]
        first, *others = [self._sample(length) for length in lengths[: 1 if paths.batching == "single" else 2]]
        return [first, *[self._sibling(first)] * paths.shared, *others]

    def _past_thresholds(self, length: int) -> int:
        thresholds = _thresholds(self._mirror.model.config.to_dict())
        return min(length, max([_SHORT, *(value for value in thresholds if value < length)]) + _SHORT)

    def _choose_batching(self, paths: Paths, reach: Reach, packing: str | bool, short: Sample, limit: float) -> Paths:
        packed, padded = replace(paths, packed=True), replace(paths, pad=pad_token(self._mirror.model.config))
        shared = replace(packed, by_position=True, shared=True)
        if reach.images:  # samples whose tokens begin alike may show different things
            packed = replace(packed, by_position=True, positions=vision.positions(self._mirror.model))
        if packing is not False:
            unshared = None
            if not reach.images and not (
                unshared := self.attempt(lambda: self._batch_fault(shared, reach, short, limit))
            ):
                return shared
            if not (fault := self.attempt(lambda: self._batch_fault(packed, reach, short, limit))):
                if unshared:
                    self._note(f"{SHARING_IS_OFF}: {unshared}.")
                return packed
            if packing is True:
                raise BadInput(f"data.packing is true, but packing would change the result: {fault}. Set it to auto.")
        if other := self.attempt(lambda: self._batch_fault(padded, reach, short, limit)):
            self._note(f"Packing and padding are off, so samples run one at a time: {other}.")
            return paths
        if packing is not False:
            self._note(f"Packing is off, so samples of similar length are padded to one batch: {fault}.")
        return padded

    def _baseline(self, sample: Sample) -> tuple[torch.Tensor, float]:
        """The model's own logits, and how far from them a result may be. Refuses a model that cannot be trained."""
        replaced: list[str] = []
        before = {name: private_torch.changes(p) for name, p in self._mirror.model.named_parameters()}
        try:
            with register_module_parameter_registration_hook(partial(_note_new_value, replaced)):
                own = self._logits(Paths(), [sample])
        except Exception as error:
            private_torch.raise_if_of_the_machine(error)
            raise BadInput(f"The model's forward pass fails on {len(sample)} tokens: {brief(error)}") from None
        after = {name: private_torch.changes(p) for name, p in self._mirror.model.named_parameters()}
        if rewritten := [name for name in before if before[name] != after[name]] + replaced:
            raise BadInput(
                f"The model's code rewrites {some(rewritten, 3)} when it evaluates, so checkpoints and the export "
                "would hold other weights. If its config has a switch for that, turn it off in a copy."
            )
        if own.isnan().any():
            raise BadInput("The model gives NaN before any training. Its weights or its config are damaged.")
        limit = self._limit(Paths(), sample, own)
        half, changed = len(sample) // 2, self._logits(Paths(), [self._sibling(sample)])
        if fault := self._agree(_excess(changed[:half], own[:half], limit, "later tokens change earlier logits")):
            raise BadInput(f"The model is not causal, so it would learn to read its targets: {fault}.")
        return own, limit

    def _measure_head(self, sample: Sample) -> Head:
        """Put known values in the place of the output layer's result, and see what the model makes of them."""
        layer = self._mirror.model.get_output_embeddings()
        if type(layer) is not nn.Linear:
            raise NotImplementedError("its output layer is adapted, or is not a plain linear one")
        known = torch.linspace(-200, 200, layer.out_features, device=self._mirror.device)
        known[:2] = torch.tensor([2.0**-20, 2.0**60])
        # What the model does next must not depend on anything that is trained, such as the norm of a weight.
        with self._mirror.running() as model, ExitStack() as stack:
            stack.enter_context(hooked(lambda _, __, output: known.expand_as(output).clone(), [layer]))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: known))  # keeps none
            result = forward.logits(model, Paths(), collate([sample], self._mirror.device))[0]
        if result.requires_grad:
            raise NotImplementedError("what it does to its logits depends on values that are trained")
        tiny, huge = result[:2].tolist()
        head = Head(tiny * 2.0**20, huge if huge < 2.0**30 else None)
        if result.shape != known.shape or not torch.allclose(head.finish(known), result, rtol=1e-5, atol=1e-6):
            raise NotImplementedError("it does more to its logits than scale and cap them")
        return head

    def _batch_fault(self, paths: Paths, reach: Reach, short: Sample, limit: float) -> str | None:
        """A long sample with short ones, in a batch that crosses every threshold that training will cross."""
        # Only a sample that is longer gives the short one padding.
        long = self._sample(self._past_thresholds(reach.sample))
        short = short if len(short) < len(long) else self._sample(max(2, len(long) // 2))
        missing = max(0, self._past_thresholds(reach.row) - len(long)) * paths.packed
        fillers = [self._sample(len(short), scored=0) for _ in range(math.ceil(missing / len(short)))]
        single = Paths(paths.head)

        # A leak can be fainter than rounding and still spoil the gradients. NaN is never faint.
        def poison(module: nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
            places = torch.arange(len(short), device=output.device)
            return output.flatten(0, 1).index_fill(0, places, math.nan).view_as(output)

        with hooked(poison, [structure.embedding(self._mirror.model)]):
            if self._logits(paths, [short, self._sample(len(short))])[short.targets :].isnan().any():
                return "a sample would see the one before it"

        longs = [long, *[self._sibling(long)] * paths.shared]
        together = self._logits(paths, [*longs, *fillers, short]).split([s.targets for s in (*longs, short)])
        alone = [self._logits(single, [sample]) for sample in (*longs, short)]
        limits = [max(limit, self._limit(single, long, alone[0]))] * len(longs) + [limit]
        what = "a sample's logits would depend on the others in its batch"
        faults = [_excess(*figures, what) for figures in zip(together, alone, limits, strict=True)]
        return next(filter(None, reversed(faults)), None) or self._image_fault(paths, short)

    def _image_baseline(self, sample: Sample, limit: float) -> tuple[Sample, torch.Tensor, float]:
        paths = Paths()
        try:
            own = self._logits(paths, [sample])
        except Exception as error:
            private_torch.raise_if_of_the_machine(error)
            raise BadInput(f"The model fails on what its processor makes of an image: {brief(error)}") from None
        limit = max(limit, self._limit(paths, sample, own))
        if not self._with_images:
            changed = replace(sample, input_ids=np.concatenate([sample.input_ids[:-1], self._sample(1).input_ids]))
            what = "after an image, later tokens change earlier logits"
            if fault := self._agree(_excess(self._logits(paths, [changed]), own, limit, what)):
                raise BadInput(f"The model is not causal, so it would learn to read its targets: {fault}.")
        return sample, own, limit

    def _image_fault(self, paths: Paths, text: Sample) -> str | None:
        """Samples with images on both sides of one without."""
        if not self._with_images:
            return None
        first, *others = self._with_images
        own = self._logits(Paths(paths.head), [text])
        cases = [first, (text, own, first[2]), *(others or [first])]
        together = self._logits(paths, [sample for sample, _, _ in cases]).split([len(own) for _, own, _ in cases])
        what = "with images, a sample's logits would depend on the others in its batch"
        return next(
            filter(None, (_excess(found, *case[1:], what) for found, case in zip(together, cases, strict=True))), None
        )

    def _choose_kernel(self, paths: Paths, dtype: torch.dtype) -> Paths:
        if self._mirror.device.type != "cuda" or dtype != torch.bfloat16:
            return paths
        sizes = {structure.head_size(config) or 64 for config in structure.layer_configs(self._mirror.model.config)}

        def objection(shared: bool) -> str | None:
            faults = (varlen.fault(self._mirror.device, n, shared) for n in sorted(sizes) if varlen.takes_size(n))
            return self._agree(next(filter(None, faults), None))

        if fault := objection(shared=False):
            self._note(f"The variable-length attention kernel is off, so each sample gets its own call: {fault}.")
            return paths
        if paths.shared and (fault := objection(shared=True)):
            self._note(f"{SHARING_IS_OFF}, since the attention kernel cannot do it: {fault}.")
        return replace(paths, varlen=True, shared=paths.shared and not fault)

    def attempt(self, probe: Callable[[], str | None]) -> str | None:
        """The probe's objection. A model that breaks on a fast path objects too."""
        try:
            fault = probe()
        except NotImplementedError as error:
            fault = str(error)
        except Exception as error:
            private_torch.raise_if_of_the_machine(error)
            fault = f"the model fails with {brief(error)}"
        return self._agree(fault)

    def _limit(self, paths: Paths, sample: Sample, exact: torch.Tensor) -> float:
        with self._mirror.noisy(torch.float32):
            return NOISE_FACTOR * _distance(self._logits(paths, [sample]), exact)

    def _logits(self, paths: Paths, samples: Sequence[Sample]) -> torch.Tensor:
        return self._mirror.logits(paths, collate(samples, self._mirror.device, paths.form))

    def _sample(self, length: int, scored: int = _SCORED) -> Sample:
        """Random tokens from the middle of the vocabulary, away from control tokens. Only its end is scored."""
        size = vocabulary(self._mirror.model.config)
        ids = self._random.integers(size // 8, max(size // 2, 2), length, dtype=np.int32)
        labels = np.where(np.arange(length) >= length - scored, ids, IGNORE).astype(np.int32)
        return Sample(ids, labels)

    def _sibling(self, sample: Sample) -> Sample:
        """It begins alike, up to the middle of the scored tokens."""
        ending = self._sample(min(_SCORED, len(sample)) // 2).input_ids
        ids = np.concatenate([sample.input_ids[: -len(ending)], ending])
        return Sample(ids, np.where(sample.labels == IGNORE, sample.labels, ids))


def _scored_at_its_end(sample: Sample) -> Sample:
    labels = sample.labels.copy()
    labels[np.flatnonzero(labels != IGNORE)[:-_SCORED]] = IGNORE
    return replace(sample, labels=labels)


def _note_new_value(names: list[str], module: nn.Module, name: str, parameter: torch.Tensor) -> None:
    """peft also registers parameters as it runs, but those are the ones that were there."""
    if isinstance(parameter, nn.Parameter) and getattr(module, name, parameter) is not parameter:
        names.append(f"the {name} of its {type(module).__name__}")


def _thresholds(config: Any, key: str = "") -> Iterator[int]:
    if isinstance(config, dict):
        for name, value in config.items():
            yield from _thresholds(value, str(name))
    elif isinstance(config, list):
        for value in config:
            yield from _thresholds(value, key)
    elif type(config) is int and _THRESHOLD.search(key):
        yield config


def _distance(logits: torch.Tensor, reference: torch.Tensor) -> float:
    """The largest spread of the difference at any position. A shift of all logits changes no probability."""
    return torch.where(logits == reference, 0.0, logits - reference).std(-1).max().item()


def _excess(logits: torch.Tensor, reference: torch.Tensor, limit: float, what: str) -> str | None:
    distance = _distance(logits, reference) if logits.shape == reference.shape else math.inf
    return None if distance <= limit else f"{what} (off by {distance:.1e}; rounding explains {limit:.1e})"
