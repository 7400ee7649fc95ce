"""`ranks.py swift|megatron RECIPE FLAGS` starts torchrun as ms-swift does, but with our program in each rank."""

import signal
import sys

if __name__ == "__main__":
    from swift.cli.main import cli_main

    from swift_omni_grpo.patches.secrets import redacted_output

    redacted_output()
    # torchrun would kill its ranks 30 s after the signal, even while they save. The ranks unblock it.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    program, sys.argv[1] = sys.argv[1], "rlhf"
    cli_main({"rlhf": f"swift_omni_grpo.tools.launcher.entry.{program}_rlhf"}, is_megatron=program == "megatron")
