"""Utilities that know nothing of training: files, ports, processes, events, and access to upstream libraries."""
