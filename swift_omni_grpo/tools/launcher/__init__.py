"""The `omni-grpo train` and `serve` commands, which run a recipe's doctor, server and trainer as child processes."""
