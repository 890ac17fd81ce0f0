"""Which chat template a run uses: the model's own, the user's, or a plain one for a model without any."""

import re
from pathlib import Path
from typing import Any

from truetune.errors import BadInput, did_you_mean
from truetune.recipe.schema import Data

PLAIN, NONE = "plain", "none"
RESERVED = ("messages", "tools", "add_generation_prompt")

# Uses no token but the end of text, which every base model knows.
_PLAIN = (
    "{%- for message in messages -%}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}"
    "{%- endfor -%}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)


def chosen_templates(data: Data, tokenizer: Any, of_processor: str | None = None) -> dict[str, str]:
    """By name, as tokenizers hold them: `default`, and perhaps `tool_use`. Empty when there is none."""
    given, own = data.chat_template, of_processor or (tokenizer.chat_template if tokenizer is not None else None)
    if given is None:
        return dict(own) if isinstance(own, dict) else {"default": own} if own else {}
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
    if tokenizer is None or not tokenizer.eos_token:
        raise BadInput("The model has no chat template and no end-of-text token, so no reply could ever stop.")
    adds_bos = tokenizer.bos_token and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    return "{{ bos_token }}" + _PLAIN if adds_bos else _PLAIN


def require_known_args(data: Data, templates: dict[str, str]) -> None:
    words = set(re.findall(r"[A-Za-z_]\w*", " ".join(templates.values())))
    for name in data.template_args:
        if name in RESERVED:
            raise BadInput(f"data.template_args cannot set {name}: it comes from the data.")
        if name not in words:
            raise BadInput(f"data.template_args: the chat template does not use {name}.{did_you_mean(name, words)}")
