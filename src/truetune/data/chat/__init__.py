"""From a chat to the text and tokens that inference will see."""
