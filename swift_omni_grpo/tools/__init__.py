"""The commands of `omni-grpo`, one folder for each. A command.py imports nothing heavy, so that --help is quick."""
