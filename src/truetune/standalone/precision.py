"""Disables TF32. GPUs use it for fp32 convolutions by default, and in some containers for matrix products too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

T = TypeVar("T")


@contextmanager
def full_precision() -> Iterator[None]:
    """Compute fp32 products and convolutions without TF32, and restore the caller's settings afterwards.

    torch has an older and a newer set of switches, and raises when it reads them while they disagree.
    So this sets both.
    """
    backends: Any = torch.backends
    operations = (
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
    )

    def set_switches(matmul_precision: str, cudnn_tf32: bool, precisions: list[str]) -> None:
        torch.set_float32_matmul_precision(matmul_precision)
        backends.cudnn.allow_tf32 = cudnn_tf32
        for operation, precision in zip(operations, precisions, strict=True):
            operation.fp32_precision = precision

    saved = (
        _older_switch(torch.get_float32_matmul_precision, "highest"),
        _older_switch(lambda: backends.cudnn.allow_tf32, True),
        [operation.fp32_precision for operation in operations],
    )
    set_switches("highest", False, ["ieee"] * len(operations))
    try:
        yield
    finally:
        set_switches(*saved)


def _older_switch(read: Callable[[], T], default: T) -> T:
    """Read one of torch's older switches, or return `default` if torch refuses."""
    try:
        return read()
    except RuntimeError:  # the caller has used the newer switches
        return default
