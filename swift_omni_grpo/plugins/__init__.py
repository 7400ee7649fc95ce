"""The plugin file, alone in its folder because ms-swift puts that folder on sys.path."""

from pathlib import Path

PLUGIN_PATH = Path(__file__).with_name("omni_grpo.py")
