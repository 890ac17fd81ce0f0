"""Error messages for a user who names an adapter where a full model is needed."""

ADAPTER_CONFIG = "adapter_config.json"
_MERGE_SCRIPT = (
    "  from peft import PeftModel\n"
    "  from transformers import AutoModelForCausalLM\n"
    "  # For a model that takes images, use AutoModelForImageTextToText, and save its processor beside it too.\n"
    "  base = AutoModelForCausalLM.from_pretrained({base!r}, dtype='float32')\n"
    "  PeftModel.from_pretrained(base, {adapter!r}).merge_and_unload().save_pretrained('merged')\n"
)


def for_adapter_only(name: str, base: str) -> str:
    """Return advice for a folder or repository that contains only an adapter for the model `base`."""
    return (
        f"{name} contains an adapter, but no model. To train without the adapter, name its base model, {base}. "
        "To start from both, merge them with `truetune export RUN --merge --out merged` if truetune trained the "
        f"adapter, and otherwise with\n{_MERGE_SCRIPT.format(base=base, adapter=name)}"
        f"Then set model.name to merged. If that has no tokenizer, set model.tokenizer to {base}."
    )


def for_adapter_beside_model(name: str, is_on_hub: bool) -> str:
    """Return advice for a folder or repository that contains both a model and an adapter."""
    folder = "model" if is_on_hub else name
    download = f"Run `hf download {name} --local-dir {folder}`. " if is_on_hub else ""
    return (
        f"{name} contains an adapter ({ADAPTER_CONFIG}) beside the model. transformers loads both, but training "
        f"would start from the model alone. {download}Move the adapter_* files out of {folder}, into a new folder "
        f"named adapter. With model.name set to {folder}, training then ignores the adapter. To start from both, run\n"
        f"{_MERGE_SCRIPT.format(base=folder, adapter='adapter')}"
        f"Then set model.name to merged, and model.tokenizer to {folder}."
    )
