"""Starts either stock ms-swift or the plugin, on the same recipes."""

import sys
import tempfile
from pathlib import Path

from swift_omni_grpo.utils.processes import swift_command
from tests.support import media
from tests.support.runs import PLUGIN, PROBES, Server, Trainer

FAMILY = "qwen3_omni_moe"
PLUGINS = Path(__file__).parent / "plugins"
STOCK = str(PLUGINS / "stock_swift.py")


def workspace(name):
    folder = Path(tempfile.mkdtemp(prefix=f"omni-grpo-{name}-"))
    print(f"Logs are in {folder}", file=sys.stderr)
    return folder


def clips(folder, count, **shape):
    paths = [media.clip(folder / f"{seed}.mp4", seed=seed, **shape) for seed in range(count)]
    return [media.row("<video>Which?", videos=[path]) for path in paths]


def start_server(folder, model, *, stock, extra=(), **options):
    plugins = [STOCK if stock else PLUGIN, PROBES, *extra]
    return Server(folder, model, FAMILY, external_plugins=plugins, **options)


def start_trainer(server, folder, rows, *, stock, extra=(), ranks=1, prefix=(), **options):
    command = swift_command("rlhf")
    if stock:
        torchrun = ["-m", "torch.distributed.run", "--nproc_per_node", str(ranks), "--master_addr", "127.0.0.1"]
        command = [sys.executable, *(torchrun if ranks > 1 else []), STOCK]
    plugins = [PROBES, *([] if stock else [PLUGIN]), *extra]
    return Trainer.on(
        server, folder, rows, ranks=ranks, command=[*prefix, *command], external_plugins=plugins, **options
    )


def print_table(header, rows):
    for line in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, line)) + " |", flush=True)
