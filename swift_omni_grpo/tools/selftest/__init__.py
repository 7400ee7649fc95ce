"""The `omni-grpo selftest` command, which tests the plugin's promises on this machine with a miniature model."""
