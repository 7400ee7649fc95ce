"""`omni-grpo train` and `serve`: one recipe in, the doctor, the server and the trainer as child processes."""
