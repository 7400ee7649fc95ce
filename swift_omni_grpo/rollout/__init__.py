"""The trainer's side of sampling: the server's client, generation with deadlines, group replacement and recovery."""
