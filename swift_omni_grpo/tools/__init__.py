"""What `omni-grpo` does, one folder for each command. A command.py imports nothing heavy, so --help is quick."""
