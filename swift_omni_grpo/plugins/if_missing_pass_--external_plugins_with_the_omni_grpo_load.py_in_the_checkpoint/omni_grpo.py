"""The plugin, under the path that a checkpoint's args.json names.

On a machine without this file, ms-swift stops and prints the folder's name, which is the only way to say what to do.
"""

from swift_omni_grpo import install

install()
