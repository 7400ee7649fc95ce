"""The `swift` program as `omni-grpo serve` starts it, which prints its command line before any plugin loads."""

from swift_omni_grpo.patches.secrets import redacted_output
from swift_omni_grpo.utils.upstream import resolve

if __name__ == "__main__":
    redacted_output()
    resolve("swift.cli.main:cli_main")()
