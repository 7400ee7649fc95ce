"""Reads data sets in their usual formats, and converts them to ms-swift rows. Begin with convert.py."""
