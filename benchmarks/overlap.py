"""A whole step with overlap and without, with the engine and the trainer on one core each.

Arguments, if any, select among: tail, judge, stale, equal, stock. A number sets the model's width. Choose one at which
sampling is about half of a step without overlap, which depends on the CPU.
"""

import json
import random
import re
import statistics
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.common import FAMILY, PLUGINS, print_table, start_server, start_trainer, workspace
from benchmarks.step import ENGINE, seconds_a_step
from swift_omni_grpo.tools.demo.miniature import build_miniature
from tests.support import media
from tests.support.runs import read_lines

GROUP, GROUPS, PROMPT, LONGEST, STEPS = 8, 8, 500, 512, 7
LONG_GROUPS, JUDGE_SLOTS = 2, 8
WIDTH = 384
FLAGS = {"num_generations": GROUP, "per_device_train_batch_size": GROUP, "gradient_accumulation_steps": GROUPS}
FLAGS |= {"max_completion_length": LONGEST, "max_steps": STEPS, "beta": 0.04, "learning_rate": 1e-6}
FLAGS |= {"dataset_shuffle": False, "train_dataloader_shuffle": False, "log_rollout_offpolicy_metrics": False}
FLAGS |= {"gradient_checkpointing": True}
ONE_THREAD, OFF = {"OMP_NUM_THREADS": 1}, {"OMNI_GRPO_OVERLAP": False}


def prompts(long_groups):
    draw = random.Random(0)
    texts = ["".join(draw.choices("abcdefgh ", k=PROMPT - 20)) for _ in range(GROUPS * STEPS)]
    marks = ["~" if long_groups and number % (GROUPS // long_groups) == 0 else ":" for number in range(len(texts))]
    return [media.row(f"{number:02}{marks[number]}{text}?") for number, text in enumerate(texts)]


def start_judge(seconds):
    """Serve JUDGE_SLOTS calls at a time, each in `seconds`, and return the settings that name this judge."""
    slots = threading.Semaphore(JUDGE_SLOTS)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            marker = re.search(r"GRADE-\w+", self.rfile.read(int(self.headers["Content-Length"])).decode())[0]
            with slots:
                time.sleep(seconds)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": f"{marker}: 3"}}]}).encode())

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 64
    judge = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=judge.serve_forever, daemon=True).start()
    return {"OMNI_GRPO_JUDGE_URL": f"http://127.0.0.1:{judge.server_port}/v1"}


def median(run, name):
    """Of the steps but the first, which warms up, and the last, in which --async_generate samples nothing."""
    return statistics.median(run.column(f"omni/{name}")[1:-1])


def best_step(off, long_groups, stale=False):
    """The shortest step that any schedule could reach, given the times of a run without overlap."""
    sync, sampling, judging, update = (median(off, f"seconds/{p}") for p in ("sync", "rollout", "reward", "optimizer"))
    passes = seconds_a_step(off, GROUPS) - sync - sampling - judging - update
    if stale:
        return sync + max(sampling, judging + passes + update)
    steps = [line["value"] for line in read_lines(off.folder / "timings.jsonl") if line["name"] == "groups"][1:]
    finished = [sync + statistics.median(times) for times in zip(*steps, strict=True)]
    usual = PROMPT + GROUP * LONGEST // 8
    tokens = [usual] * (GROUPS - long_groups) + [usual + LONGEST * 7 // 8] * long_groups
    judged = trained = 0
    for arrival, size in zip(finished, tokens, strict=True):  # no order is better than that of their arrival
        judged = max(judged, arrival) + judging / GROUPS
        trained = max(trained, judged) + passes * size / sum(tokens)
    return trained + update


def main(names, width):
    folder = workspace("overlap")
    shape = {"hidden_size": width, "moe_intermediate_size": 2 * width}
    build_miniature(FAMILY, folder / "model", favoured=tuple("ABCD"), text_config=shape)  # it never ends early
    rows = {count: media.write_rows(folder / f"{count}.jsonl", prompts(count)) for count in (0, LONG_GROUPS)}
    table = []

    def serving(stock):
        options = {"extra": [str(PLUGINS / "long_tail.py")], "prefix": ("taskset", "-c", "0"), "env": ONE_THREAD}
        return start_server(folder / f"server-{stock}", folder / "model", stock=stock, **options, **ENGINE)

    def train(server, name, env, long_groups=LONG_GROUPS, **flags):
        options = {"extra": [str(PLUGINS / "timers.py")], "prefix": ("taskset", "-c", "1"), "env": ONE_THREAD | env}
        run = start_trainer(server, folder / name, rows[long_groups], stock=name == "stock", **options, **FLAGS | flags)
        return run.finish(1200)

    def compare(title, off, on, best):
        before, after = seconds_a_step(off, GROUPS), seconds_a_step(on, GROUPS)
        figures = before, after, before / after, best, median(on, "trainer_idle"), median(on, "engine_idle")
        table.append([title, *(f"{value:.2f}" for value in figures)])

    with serving(stock=False) as server:
        off = train(server, "off", OFF)
        print(f"Without overlap, sampling is {median(off, 'trainer_idle'):.0%} of a step")
        if "tail" in names:
            compare("On-policy", off, train(server, "on", {}), best_step(off, LONG_GROUPS))
        if "judge" in names:
            env = start_judge(median(off, "seconds/rollout") * JUDGE_SLOTS / (GROUP * GROUPS))
            judged = {"reward_funcs": ["spread", "omni_judge"]}
            plain, overlapped = train(server, "judge-off", env | OFF, **judged), train(server, "judge", env, **judged)
            compare("On-policy, with a judge", plain, overlapped, best_step(plain, LONG_GROUPS))
        if "stale" in names:
            compare("Staleness 1", off, train(server, "stale", {}, async_generate=True), best_step(off, 0, stale=True))
        if "equal" in names:
            plain, overlapped = train(server, "equal-off", OFF, 0), train(server, "equal", {}, 0)
            compare("Equal short completions", plain, overlapped, best_step(plain, 0))
    print_table(["Work", "Off, s a step", "On", "Ratio", "Best possible", "Trainer idle", "Engine idle"], table)
    if "stock" in names:
        with serving(stock=True) as server:
            seconds = seconds_a_step(train(server, "stock", {}, async_generate=True), GROUPS)
        print(f"Stock ms-swift with --async_generate takes {seconds:.2f} s a step")


if __name__ == "__main__":
    chosen = [word for word in sys.argv[1:] if not word.isdigit()] or ["tail", "judge", "stale", "equal", "stock"]
    main(chosen, int(next(filter(str.isdigit, sys.argv[1:]), WIDTH)))
