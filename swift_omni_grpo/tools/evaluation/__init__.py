"""`omni-grpo eval`, and `compare` and `filter`, which read its results."""
