"""The trainer's three passes over one group, beside a short rebuilding of stock ms-swift's way of running them.

passes.py measures real ms-swift. This one needs torch, transformers and peft alone. On a GPU it uses bf16 and
Qwen3-Omni's real width; on a CPU, fp32 and a narrower model.
Arguments, if any, select among: passes, profile, growth. The last writes growth.png, with matplotlib.
"""

import json
import multiprocessing
import os
import resource
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from tests.support.thinkers import (
    DEVICE,
    DTYPE,
    QWEN3,
    Accumulated,
    Shared,
    Stock,
    answered,
    build_thinker,
    prompt,
    towers_of,
)

ON_GPU = DEVICE.type == "cuda"
VOCABULARY, COMPLETION = 152064, 128
WIDE = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2, "moe_intermediate_size": 512}
WIDE |= {"num_hidden_layers": 4, "num_experts": 8, "vocab_size": VOCABULARY}
REAL = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "moe_intermediate_size": 768}
REAL |= {"num_hidden_layers": 12, "num_experts": 128, "num_experts_per_tok": 8, "vocab_size": VOCABULARY}
REAL |= {"head_dim": 128, "mrope_section": [24, 20, 20]}
SWEPT = {"vocab_size": 2048}  # so that stock's logits fit at ten times the prompt
WAYS = {
    "stock": "Stock's layout",
    "all": "The group in one micro-batch",
    "singly": "Batch size 1",
}


def _resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def _workload(way, shape, prompt_tokens, group, micro_batch):
    """A function that runs the passes, warmed up."""
    thinker = build_thinker(QWEN3, lora=True, **shape)
    frames = (prompt_tokens - 16) // 16

    def passes(samples):
        if way == "stock":
            batches = [Stock(thinker, samples[at : at + micro_batch]) for at in range(0, len(samples), micro_batch)]
        else:
            batches = [(Accumulated if way == "singly" else Shared)(thinker, samples, towers_of(thinker))]
        for batch in batches:
            each = batch.each if way == "singly" else lambda batch=batch: [batch.log_probs()]
            with torch.no_grad():
                for _ in range(2 if way == "stock" else 1):  # the plugin has no old-policy pass
                    list(each())
            for logps in each():
                logps.sum().backward()
        if ON_GPU:
            torch.cuda.synchronize()

    video = prompt(thinker, frames=frames, side=8, text=prompt_tokens - 16 * frames - 2)
    samples = answered(video, [COMPLETION] * group)
    passes(samples if ON_GPU else answered(prompt(thinker, frames=1), [2, 2]))  # kernels load on first use
    return lambda: passes(samples)


def _measure(*workload):
    """Seconds for the passes, and the peak in bytes with the weights counted. A process of its own has a clean peak."""
    baseline = _resident()
    run = _workload(*workload)
    started = time.perf_counter()
    run()
    seconds = time.perf_counter() - started
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - baseline
    return seconds, torch.cuda.max_memory_allocated() if ON_GPU else peak


def _apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn" if ON_GPU else "fork")) as pool:
        return pool.submit(function, *arguments).result()


def measure(way, shape, prompt_tokens=2000, group=8):
    """Stock holds three copies of its logits. Where those cannot fit it gets smaller batches, which flatters it."""
    room = torch.cuda.mem_get_info()[0] if ON_GPU else os.sysconf("SC_PHYS_PAGES") * resource.getpagesize()
    a_row = 3 * (prompt_tokens + COMPLETION) * shape["vocab_size"] * DTYPE.itemsize
    micro_batch = group
    while way == "stock" and micro_batch > 1 and micro_batch * a_row > 0.75 * room:
        micro_batch //= 2
    seconds, peak = _apart(_measure, way, shape, prompt_tokens, group, micro_batch)
    return {"seconds": seconds, "GB": peak / 1e9, "micro_batch": 1 if way == "singly" else micro_batch}


def passes():
    print("| | Rows a micro-batch | Seconds | Times faster | Peak GB | Of stock |\n|---|---|---|---|---|---|")
    stock = None
    for way, title in WAYS.items():
        found = measure(way, REAL if ON_GPU else WIDE)
        stock = stock or found
        speed, share = stock["seconds"] / found["seconds"], found["GB"] / stock["GB"]
        cells = f"{found['micro_batch']} | {found['seconds']:.2f} | {speed:.1f} | {found['GB']:.1f} | {share:.0%}"
        print(f"| {title} | {cells} |", flush=True)


def _kind(operator):
    if "attention" in operator.key:
        return "Attention"
    return "The layers' and the tower's matrix products" if operator.key.endswith("mm") else "All else"


def _in_the_head(event):
    return event is not None and (event.name.startswith("_Chunked") or _in_the_head(event.cpu_parent))


def _profile():
    run, seconds = _workload("all", REAL if ON_GPU else WIDE, 2000, 8, 8), Counter()
    with torch.profiler.profile() as profiler:
        run()
    for operator in profiler.events():
        if operator.key.startswith("aten::"):  # on a GPU each kernel is listed again under its own name
            spent = operator.self_device_time_total if ON_GPU else operator.self_cpu_time_total
            seconds["The head" if _in_the_head(operator) else _kind(operator)] += spent / 1e6
    return seconds


def profile():
    """Where the time of the plugin's passes goes."""
    seconds = _apart(_profile)
    print("| Operators | Seconds | Share |\n|---|---|---|")
    for kind, spent in seconds.most_common():
        print(f"| {kind} | {spent:.1f} | {spent / seconds.total():.0%} |")


def growth():
    shape = REAL | SWEPT if ON_GPU else SWEPT
    sweeps = {
        "Completions in a group (P = 2,000)": {size: (2000, size) for size in (2, 4, 8, 16)},
        "Prompt tokens (G = 8)": {tokens: (tokens, 8) for tokens in (1000, 2000, 5000, 10000, 20000)},
    }
    found = {}
    for point in dict.fromkeys(point for sweep in sweeps.values() for point in sweep.values()):
        ways = ("stock", "all") if ON_GPU or point[0] <= 10000 else ("all",)  # stock would take many minutes
        found[point] = {way: measure(way, shape, *point) for way in ways}
        print(json.dumps({"P": point[0], "G": point[1], **found[point]}), flush=True)
    plot(sweeps, found, Path("growth.png"))


def plot(sweeps, found, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5.2), layout="constrained")
    for column, (title, sweep) in zip(figure.subplots(2, 2, sharex="col").T, sweeps.items(), strict=True):
        for axes, (unit, label) in zip(column, {"seconds": "Seconds", "GB": "Peak GB"}.items(), strict=True):
            for way, name, colour in (("stock", "Stock", "#8a8f98"), ("all", "Plugin", "#1f6feb")):
                line = {x: found[point][way][unit] for x, point in sweep.items() if way in found[point]}
                axes.plot(list(line), list(line.values()), "o-", color=colour, label=name)
                last = max(line.items())
                axes.annotate(f"{last[1]:.1f}", last, (-22, 6), textcoords="offset points")
            axes.set(ylabel=label, xticks=[x for x in sweep if x != 2000], ylim=(0, 1.1 * axes.get_ylim()[1]))
            axes.spines[["top", "right"]].set_visible(False)
        column[1].set_xlabel(title)
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name() if ON_GPU else f'{os.cpu_count()} CPU cores'}, {DTYPE}")
    parts = {"passes": passes, "profile": profile, "growth": growth}
    for part in sys.argv[1:] or parts:
        parts[part]()
