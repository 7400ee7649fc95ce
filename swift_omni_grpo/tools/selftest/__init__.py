"""`omni-grpo selftest`: the promises, tried on this machine's devices with a miniature."""
