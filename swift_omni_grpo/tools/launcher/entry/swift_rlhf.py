"""Runs one rank of `swift rlhf` for `omni-grpo train`."""

import signal

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})  # see ranks.py
    from swift.cli.utils import try_use_single_device_mode

    try_use_single_device_mode()  # before anything imports torch

    from swift_omni_grpo.tools.launcher.rank import run_rank

    run_rank("swift.pipelines:rlhf_main")
