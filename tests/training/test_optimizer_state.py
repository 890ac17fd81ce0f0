"""An optimizer's state is saved and restored without knowing what it contains."""

from functools import partial

import pytest
import torch

from truetune.training.optimizer import allocate_state, optimizer_state

OPTIMIZERS = {
    "adamw": (partial(torch.optim.AdamW, fused=True), {"exp_avg", "exp_avg_sq"}),
    "adam": (partial(torch.optim.Adam, amsgrad=True), {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}),
    "rmsprop": (partial(torch.optim.RMSprop, momentum=0.9), {"square_avg", "momentum_buffer"}),
}


def update(optimizer, parameter, gradients):
    for gradient in gradients:
        parameter.grad = gradient.clone()
        optimizer.step()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_restored_optimizer_continues_bit_for_bit(name):
    kind, keys = OPTIMIZERS[name]
    build = partial(kind, lr=0.1, weight_decay=0.1)
    start, *gradients = torch.randn(5, 37, generator=torch.Generator().manual_seed(0))
    untouched = torch.nn.Parameter(start.clone())
    update(build([untouched]), untouched, gradients)

    first = torch.nn.Parameter(start.clone())
    optimizer = build([first])
    allocate_state(optimizer, 0)
    assert first.grad is None
    update(optimizer, first, gradients[:2])
    saved = optimizer_state(optimizer, {first: "layer.weight"})
    assert saved.keys() == {f"optimizer.{key}.layer.weight" for key in keys}

    second = torch.nn.Parameter(first.detach().clone())
    optimizer = build([second])
    allocate_state(optimizer, 2)
    for key, tensor in optimizer_state(optimizer, {second: "layer.weight"}).items():
        tensor.copy_(saved[key])
    update(optimizer, second, gradients[2:])
    assert second.equal(untouched)
