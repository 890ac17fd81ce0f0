"""Images in a chat: where they are, their pixels, and the tokens that the processor makes of them."""
