"""Write the support table, docs/support.md, from the zoo's results."""

import re
import textwrap
from collections import defaultdict

import torch
import transformers

from tests.zoo.check import AXES, BALANCE, IN_PART, LENGTHS, LIMIT, PASS

COLUMNS = ("full", "LoRA", "FSDP2", "bf16", "balancing", *AXES, "batches", "chunked loss")
_MEASURED = re.compile(r" \(differs by .*\)|: (a loss is off|the model fails with).*(?=\.$)")
HEAD = """# Supported architectures

{summary}

`make zoo` writes this page, and `python -m tests.zoo TYPE` repeats one row. Each type is a random model of 4 layers
and width 64, on {samples} samples of {shortest} to {longest} tokens in several micro-batches, on the CPU.

| Column | Meaning |
|---|---|
| full, LoRA | On one rank, each parameter's gradient is within {limit:g} of a reference loop's, relative to its norm or to a thousandth of the whole gradient's, whichever is larger. Then two steps are trained, exported and verified. |
| FSDP2 | The same in full on two ranks, with resharding and activation checkpointing |
| bf16 | Two steps in bf16 on two ranks are trained, exported and verified. |
| balancing | As FSDP2 without those two settings, with LoRA on the experts and a [balancing loss](models.md#mixtures-of-experts) of {balance:g} |
| tensor, sequence, pipeline, context, expert | The gradients as in full, with that [axis](parallelism.md) on two ranks and activation checkpointing. "in part" leaves some module, or the vocabulary, whole on each rank. |
| batches, chunked loss | The [fast paths](architecture.md#models-stay-unmodified) that the start-up checks allowed. Those run again on your own model. |

"""  # noqa: E501


def write(path, results):
    passed = sum(all(result.cells.get(column) == PASS for column in COLUMNS[:3]) for result in results)
    split = {axis: sum(result.cells.get(axis) in (PASS, IN_PART) for result in results) for axis in AXES}
    summary = (
        f"{passed} of the {len(results)} causal-LM types of transformers {transformers.__version__} pass in full, with "
        f"LoRA and under FSDP2 (torch {torch.__version__.partition('+')[0]}). The others are [refused](#refusals). "
        f"The worst gradient error is {max(e for result in results for e in result.errors.values()):.1e}. "
        f"Of the axes, {', '.join(f'{axis} works with {number}' for axis, number in split.items())}."
    )
    sizes = {"samples": len(LENGTHS), "shortest": min(LENGTHS), "longest": max(LENGTHS)}
    lines = [_row(["Type", *COLUMNS]), "|---" * (1 + len(COLUMNS)) + "|"]
    lines += [_row([result.kind, *(result.cells.get(column, "") for column in COLUMNS)]) for result in results]
    refusals = defaultdict(list)
    for result in results:
        whole = [reason for column, reason in result.reasons.items() if column not in AXES]
        reasons = whole if result.cells["full"] != PASS else result.reasons.values()
        for reason in dict.fromkeys(_MEASURED.sub("", reason) for reason in reasons):
            refusals[reason].append(result.kind)
    lines += ["", "## Refusals", "", "| Type | Message |", "|---|---|"]
    lines += [_row([", ".join(kinds), reason.replace("|", "\\|")]) for reason, kinds in refusals.items()]
    head = HEAD.format(summary=textwrap.fill(summary, 120), limit=LIMIT, balance=BALANCE, **sizes)
    path.write_text(head + "\n".join(lines) + "\n")


def _row(cells):
    return f"| {' | '.join(cells)} |"
