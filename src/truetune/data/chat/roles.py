"""Chat roles, and their names in other data formats, such as ShareGPT's `human` and `gpt`."""

from typing import Any

CALL_ROLES = ("function_call", "tool_call")
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", *CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}


def written_role(message: Any) -> str:
    """Return a raw message's role as the data spells it, in lower case, or an empty string if it has none."""
    role = (message.get("role") or message.get("from")) if isinstance(message, dict) else None
    return role.strip().lower() if isinstance(role, str) else ""


def is_reply(message: Any) -> bool:
    """Return whether a raw message is the assistant's."""
    return ROLES.get(written_role(message)) == "assistant"
