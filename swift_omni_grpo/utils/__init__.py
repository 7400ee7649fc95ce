"""Plumbing that knows nothing of training: files, ports, processes, events, and names in the hosts."""
