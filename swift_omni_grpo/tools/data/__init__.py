"""Reads data set files, and converts published formats into ms-swift rows."""
