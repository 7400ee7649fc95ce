"""The `omni-grpo report` command, which writes one HTML page on a run. Nothing here imports ms-swift."""
