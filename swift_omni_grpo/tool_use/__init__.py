"""Lets the model call tools between its turns: ms-swift's scheduler `omni_tools`, and `@tool`."""

SCHEDULER = "omni_tools"
