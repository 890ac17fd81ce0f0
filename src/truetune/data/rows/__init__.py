"""Turn a row of any format into a chat, a text or tokens."""
