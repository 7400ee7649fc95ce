"""Makes the self-test's runs, and gathers their checks into one result for a bug report."""

import platform
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tools.selftest.checks import CHECKS, Failed
from swift_omni_grpo.tools.selftest.runs import Runner, visible_gpus
from swift_omni_grpo.utils import versions

FORMAT = 1
_PACKAGES = (*versions.TESTED, "trl", "peft", "deepspeed", "megatron-core", "mcore-bridge", "transformer-engine")


def self_test(runs: Sequence[str], dtype: str | None, plugins: list[str], say: Callable[[str], None]) -> dict[str, Any]:
    """Make the named runs, and return their checks with the devices and versions.

    The logs are kept if a check fails.
    """
    settings, started, count = Settings.load(), time.monotonic(), torch.cuda.device_count()
    folder = Path(tempfile.mkdtemp(prefix="omni-grpo-selftest-"))
    runner = Runner(folder, visible_gpus(count), dtype or ("bfloat16" if count else "float32"), plugins)
    say(f"Building a miniature in {folder}")
    runner.build()
    checks = [row for name in dict.fromkeys(runs) for row in _run_checks(runner, name, say)]
    ok = all(row["result"] != "fail" for row in checks)
    if ok:
        shutil.rmtree(folder)
    installed = {name: version for name in _PACKAGES if (version := versions.installed(name))}
    cuda = {"CUDA": torch.version.cuda, "NCCL": ".".join(map(str, torch.cuda.nccl.version()))} if count else {}
    return {
        "format": FORMAT,
        "ok": ok,
        "checks": checks,
        "devices": f"{count} x {torch.cuda.get_device_name()}" if count else f"CPU ({platform.machine()})",
        "dtype": runner.dtype,
        "versions": {"swift-omni-grpo": versions.VERSION, "Python": platform.python_version()} | installed | cuda,
        "settings": settings.changed(),
        "seconds": round(time.monotonic() - started),
        "logs": None if ok else str(folder),
    }


def _run_checks(runner: Runner, run: str, say: Callable[[str], None]) -> Iterator[dict[str, str]]:
    """Make one run if this machine can, and yield a row for each of its checks."""
    if not (skip_reason := runner.skip_reason(run)):
        say(f"Running {run}")
        outcome = runner.run(run)
    for check in (check for check in CHECKS if check.run == run):
        result, detail = "not run", skip_reason or ("" if runner.gpus else check.needs_gpu)
        try:
            result, detail = (result, detail) if detail else ("pass", check.judge(outcome, runner.dtype))
        except Failed as failure:
            result, detail = "fail", str(failure)
        yield {"check": check.name, "result": result, "detail": detail}


def table(result: dict[str, Any]) -> str:
    """Return the result as a Markdown table, which reads well in a terminal too."""
    width = max(len(row["check"]) for row in result["checks"])
    rows = [("Check", "Result", "Detail"), ("-" * width, "-" * 7, "---"), *(row.values() for row in result["checks"])]
    lines = [
        f"| {name:{width}} | {how:7} | {' '.join(detail.split()).replace('|', '/')} |" for name, how, detail in rows
    ]
    lines += ["", f"{result['devices']}, {result['dtype']}, {result['seconds']} s"]
    lines.append(", ".join(f"{name} {version}" for name, version in result["versions"].items()))
    lines += [f"{name}={value}" for name, value in result["settings"].items()]
    return "\n".join(lines + [f"The logs are in {result['logs']}"] * bool(result["logs"]))
