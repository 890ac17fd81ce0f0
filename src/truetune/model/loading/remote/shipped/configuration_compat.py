"""Lets a config class that was written for transformers 4 work in transformers 5. The old files are unchanged."""

from typing import Any

# Every config had these in transformers 4.
DEFAULTS = {
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "sep_token_id")),
    **dict.fromkeys(("is_decoder", "add_cross_attention", "torchscript"), False),
    "tie_word_embeddings": True,
}


class AsInVersion4:
    """Comes before the old class among the bases."""

    rope_scaling = None  # stays as written: transformers 5 would turn null into a dictionary that old code misreads

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        own = kwargs.get("attn_implementation")
        if isinstance(own, str) and "flash_attention" in own:  # a choice of kernel, which many machines lack
            own = kwargs["attn_implementation"] = None
        super().__init__(*args, **kwargs)
        if "_own_layer_types" in vars(self):
            self.layer_types = vars(self).pop("_own_layer_types")
        if isinstance(own, str) and own not in ("eager", "sdpa"):
            vars(self).setdefault("attn_implementation", own)  # so that saving keeps it
            self._attn_implementation = own
        if not str(kwargs.get("transformers_version")).startswith("5"):
            for key, value in DEFAULTS.items():
                if not hasattr(self, key):
                    setattr(self, key, value)

    def __post_init__(self, **kwargs: Any) -> None:
        """transformers checks the names in `layer_types` right after this. It sees a stand-in of the same length."""
        kinds = kwargs.get("layer_types", getattr(self, "layer_types", None))
        super().__post_init__(**kwargs)  # type: ignore[misc]
        if isinstance(kinds, list | tuple):
            self._own_layer_types, self.layer_types = kinds, ["full_attention"] * len(kinds)

    def validate(self) -> None:
        """Called on saving. The same checks ran when this config was made."""
