"""The roles of a chat, under the names that its dialects give them."""

from typing import Any

CALL_ROLES = ("function_call", "tool_call")
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", *CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}


def written_role(message: Any) -> str:
    """Return the role that a message gives itself, in lower case. It is empty where there is none."""
    role = (message.get("role") or message.get("from")) if isinstance(message, dict) else None
    return role.strip().lower() if isinstance(role, str) else ""


def is_reply(message: Any) -> bool:
    return ROLES.get(written_role(message)) == "assistant"
