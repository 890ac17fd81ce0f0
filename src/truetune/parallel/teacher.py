"""A sharded, frozen model that gives a student its outputs."""

from collections.abc import Sequence

import torch

from truetune.data.samples import Sample
from truetune.model.forward.distillation import OutputLayer
from truetune.model.forward.head import VocabularyShard
from truetune.parallel.engine import Engine
from truetune.parallel.gathered import live_values


class ShardedTeacher:
    """Runs the teacher up to its output layer. The student's loss applies that layer, a chunk of targets at a time."""

    def __init__(self, engine: Engine, shared_tokens: int, student_part: VocabularyShard | None) -> None:
        """Gather the rows of the output layer that this rank needs. Every rank must call this.

        Those are the rows of the first `shared_tokens` ids, within the student's shard if its vocabulary is split.
        """
        self.engine = engine
        tokens = range(shared_tokens)
        if student_part:
            tokens = tokens[student_part.start : student_part.start + student_part.widest]
        layer = _output_layer(engine, tokens)
        pipeline = engine.mesh.pipeline
        self.layer = layer if pipeline.rank == pipeline.size - 1 else None

    def states(self, samples: Sequence[Sample], micro_batch_tokens: int) -> list[torch.Tensor]:
        """Return the states [targets, width] of this data rank's samples, on the CPU. Every rank must call this."""
        self.engine.batcher.micro_batch_tokens = micro_batch_tokens  # the student's, which shrinks if memory runs out
        return self.engine.states(samples)


def _output_layer(engine: Engine, tokens: range) -> OutputLayer:
    """Return the model's output layer for the ids `tokens`. Every rank must call this."""
    head = engine.sharded_model.paths.head
    if head is None:
        return OutputLayer(tokens=tokens)
    model = engine.sharded_model.model
    linear = model.get_output_embeddings()
    prefix = next(name for name, module in model.named_modules() if module is linear)
    values = live_values(model, engine.mesh)

    def rows(name: str) -> torch.Tensor:
        part = values(f"{prefix}.{name}")[tokens.start : tokens.stop]
        return part.clone() if engine.mesh.tensor.size > 1 else part  # a view would keep the gathered tensor alive

    return OutputLayer(rows("weight"), None if linear.bias is None else rows("bias"), head)
