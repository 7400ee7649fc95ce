"""The importer: reads data sets as people have them, and makes ms-swift rows of them. Begin with convert.py."""
