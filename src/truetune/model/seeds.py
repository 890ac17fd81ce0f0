"""Seeding the generators that a model's own code draws from."""

import torch


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the generators of the CPU and of `device`. `torch.manual_seed` would also seed every other GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
