"""The demo commands, each of which trains a small model on a simple task, on the CPU."""
