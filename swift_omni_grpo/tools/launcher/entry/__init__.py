"""The programs that `omni-grpo train` starts. They are run as files, so this folder comes first on sys.path."""
