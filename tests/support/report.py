"""Writing a run's records, and reading its report: as text, and in a real browser."""

import contextlib
import html
import json
import re
import shutil

from swift_omni_grpo.tools.report.page import write_report
from tests.support.runs import read_lines

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_OFF_THE_NETWORK = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND",
]  # fmt: skip


CLOSING = {"log_history": []}


def append(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def start_run(folder, steps, **args):
    append(folder / "args.json", {"num_generations": 2, **args})
    for step in range(1, steps + 1):
        log_step(folder, step)
    return folder


def log_step(folder, step, changes=(), max_steps=10):
    line = {"reward": step / 10, "rewards/mine/mean": 0.5, "grad_norm": 2.0, "omni/logprob_gap": 1e-7}
    line |= {"omni/seconds/rollout": 3.0, "omni/seconds/forward": 1.0, "global_step/max_steps": f"{step}/{max_steps}"}
    append(folder / "logging.jsonl", line | dict(changes))


def finish(folder, step):
    append(folder / "logging.jsonl", {"train_runtime": 1.0, "global_step/max_steps": f"{step}/10"}, CLOSING)


def group(text="A"):
    completions = [{"text": text, "rewards": [1.0], "advantage": 0.7}, {"text": "", "rewards": [None], "advantage": 0}]
    return {"prompt": [], "media": [], "reward_names": ["mine"], "completions": completions}


@contextlib.contextmanager
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=_OFF_THE_NETWORK)


def text_of(page):
    """What a reader sees of some HTML, on one line."""
    return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", page, flags=re.S)).split())


def assert_reports(output, status="Finished"):
    """For the folder of a real run on videos with audio: its samples are right, and its page shows them."""
    samples = read_lines(output / "omni_grpo" / "samples.jsonl")
    steps = [line for line in read_lines(output / "logging.jsonl") if "reward" in line]
    assert samples[-1]["step"] == int(steps[-1]["global_step/max_steps"].split("/")[0])
    # With --log_completions, ms-swift's own table of the step starts with the same group.
    tables = {int(table["step"][0]): table for table in reversed(read_lines(output / "completions.jsonl"))}
    for sample in samples:
        completions = sample["completions"]
        assert len(completions) > 1 and abs(sum(one["advantage"] for one in completions)) < 1e-3
        if table := tables.get(sample["step"]):
            assert [media["sources"][0]["location"] for media in sample["media"]] == table["media"][0]
            for row, one in enumerate(completions):
                assert one["text"] == table["completion"][row] and one["advantage"] == table["advantages"][row]
                assert one["rewards"] == [table[name][row] for name in sample["reward_names"]]
    report = write_report(output)
    page = report.path.read_text()
    text = text_of(page)
    assert report.status.title == status and "left out" not in text and "Not shown" not in text
    assert "as the model got it" in text and "data:image/jpeg" in page and "data:audio/" in page
    assert "A step takes" in text and all(name in text for name in samples[-1]["reward_names"])
    assert all(record["file"] in text for record in read_lines(output / "omni_grpo" / "quarantine.jsonl"))
