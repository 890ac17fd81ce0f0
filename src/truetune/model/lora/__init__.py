"""Which weights are trained, and the LoRA adapters on them."""
