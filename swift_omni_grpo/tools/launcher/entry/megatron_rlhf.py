"""Runs one rank of `megatron rlhf` for `omni-grpo train`."""

import os
import signal

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})  # see ranks.py
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron needs it before CUDA starts

    from swift_omni_grpo.patches.cpu.megatron import adapt_megatron_to_cpu
    from swift_omni_grpo.tools.launcher.rank import run_rank

    adapt_megatron_to_cpu()
    run_rank("swift.megatron:megatron_rlhf_main")
