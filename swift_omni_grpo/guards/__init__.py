"""Checks that stop a run which has gone wrong, and say why."""
