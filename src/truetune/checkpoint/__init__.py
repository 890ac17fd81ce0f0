"""The run folder and its checkpoints: their files, and how they are written, checked and read."""
