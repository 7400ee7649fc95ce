"""The plugin file, alone in its folder because ms-swift puts that folder on sys.path."""
