"""Runs the `swift` program for `omni-grpo serve`, with secrets masked.

`swift` prints its command line before any plugin loads, so a plugin file could not mask them.
"""

from swift_omni_grpo.patches.secrets import redacted_output
from swift_omni_grpo.utils.upstream import resolve

if __name__ == "__main__":
    redacted_output()
    resolve("swift.cli.main:cli_main")()
