"""The `omni-grpo eval` command, and `compare` and `filter`, which read its results."""
