"""`omni-grpo eval`: held-out scores as they are, without the sound, and without the picture."""
