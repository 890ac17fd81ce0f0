"""Start-up checks that compare each fast path with the model's own forward pass."""
