"""The `omni-grpo doctor` command, which checks all that can be known about a recipe before any weight loads."""
