"""Fine-tune Hugging Face models, and prove that the export is the model you trained.

The names in `__all__` are the whole Python interface. Every submodule is private.
"""

from truetune.api import train, verify
from truetune.checkpoint.run import Run
from truetune.errors import BadInput, CheckFailed, RunFailed, Stopped, TruetuneError
from truetune.recipe.schema import Recipe

__version__ = "0.1.0"
__all__ = ["BadInput", "CheckFailed", "Recipe", "Run", "RunFailed", "Stopped", "TruetuneError", "train", "verify"]
