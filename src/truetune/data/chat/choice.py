"""Choosing a run's chat template: the model's, the user's, or the built-in `plain` one for a model that has none."""

import re
from pathlib import Path
from typing import Any

from truetune.errors import BadInput, did_you_mean
from truetune.recipe.schema import Data

# The special values of data.chat_template.
PLAIN = "plain"
NONE = "none"
RESERVED = ("messages", "tools", "add_generation_prompt")  # template variables that users cannot set

# Uses no token but the end of text, which every base model knows.
_PLAIN_TEMPLATE = (
    "{%- for message in messages -%}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}"
    "{%- endfor -%}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)


def chosen_templates(data: Data, tokenizer: Any, processor_template: str | None = None) -> dict[str, str]:
    """Return the chat templates by name: `default`, and perhaps `tool_use`. The result is empty if there is none."""
    given = data.chat_template
    model_template = processor_template
    if not model_template and tokenizer is not None:
        model_template = tokenizer.chat_template
    if given is None:
        if isinstance(model_template, dict):
            return dict(model_template)
        return {"default": model_template} if model_template else {}
    if given == NONE:
        return {}
    if given == PLAIN:
        return {"default": plain_template(tokenizer)}
    if "{{" in given or "{%" in given:
        return {"default": given}
    try:
        return {"default": Path(given).expanduser().read_text("utf-8-sig")}
    except (OSError, UnicodeError) as error:
        raise BadInput(
            f"data.chat_template must be {PLAIN}, {NONE}, Jinja text or a Jinja file, "
            f"and {given} cannot be read: {error}"
        ) from None


def plain_template(tokenizer: Any) -> str:
    """Return the built-in template. It starts with the BOS token if the tokenizer adds one to ordinary text."""
    if tokenizer is None or not tokenizer.eos_token:
        raise BadInput("The model has no chat template and no end-of-text token, so no reply could ever stop.")
    adds_bos = tokenizer.bos_token and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    return "{{ bos_token }}" + _PLAIN_TEMPLATE if adds_bos else _PLAIN_TEMPLATE


def require_known_args(data: Data, templates: dict[str, str]) -> None:
    """Raise BadInput if `data.template_args` sets a reserved variable, or one that no template mentions."""
    words = set(re.findall(r"[A-Za-z_]\w*", " ".join(templates.values())))
    for name in data.template_args:
        if name in RESERVED:
            raise BadInput(f"data.template_args cannot set {name}: it comes from the data.")
        if name not in words:
            raise BadInput(f"data.template_args: the chat template does not use {name}.{did_you_mean(name, words)}")
