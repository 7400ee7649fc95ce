"""The commands of `omni-grpo`. Heavy imports wait inside each, so that --help is quick."""
