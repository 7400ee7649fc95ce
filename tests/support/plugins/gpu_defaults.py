"""Gives a CPU the async scheduling that vLLM picks on GPUs, and notes what an engine runs, in engine.json.

For its second model runner, also set runs.SECOND_RUNNER, and start a new interpreter.
"""

import json

from triggers import FAULTS
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker.cpu_worker import CPUWorker

from swift_omni_grpo.utils.upstream import wrap


class Worker(CPUWorker):
    """As `worker_cls`, it makes a worker in a process of its own import this file."""


def keep_scheduling(config, update=CpuPlatform.check_and_update_config):
    chosen = config.scheduler_config.async_scheduling
    update(config)
    config.scheduler_config.async_scheduling = chosen


CpuPlatform.check_and_update_config = staticmethod(keep_scheduling)


@wrap("vllm.v1.worker.gpu_model_runner:AsyncGPUModelRunnerOutput.__init__")
def _(original, *args, async_output_copy_stream, **kwargs):
    async_output_copy_stream.wait_stream = lambda _: None  # which vLLM 0.23's stand-in for a stream lacks
    original(*args, async_output_copy_stream=async_output_copy_stream, **kwargs)


@wrap("swift.infer_engine.vllm_engine:VllmEngine._prepare_engine")
def _(original, engine):
    original(engine)
    config = engine.engine.vllm_config
    used = {"second runner": config.use_v2_model_runner, "async": config.scheduler_config.async_scheduling}
    (FAULTS.parent / "engine.json").write_text(json.dumps(used))
