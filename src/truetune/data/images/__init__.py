"""Find and decode the images in a chat, and turn them into tokens and model inputs with the model's processor."""
