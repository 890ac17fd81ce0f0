"""Seeds torch's global random number generators, which a model uses for dropout and weight initialisation."""

import torch


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the random number generators of the CPU and of `device`. `torch.manual_seed` would seed every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
