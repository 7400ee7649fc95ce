"""`omni-grpo eval` on a finished demo."""

import json
import subprocess
from pathlib import Path


def assert_uses_audio_and_image(program, demo_folder):
    """Either modality alone leaves two of the demo's four answers open. Returns the three means."""
    folder = Path(demo_folder)
    checkpoint, output = json.loads((folder / "result.json").read_text())["checkpoint"], folder / "eval.json"
    flags = ["--dataset", folder / "data" / "held_out.jsonl", "--output", output, "--max_batch_size", "64"]
    done = subprocess.run([program, "eval", checkpoint, *flags], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    result = json.loads(output.read_text())
    means = {condition: score["mean"] for condition, score in result["scores"]["omni_choice"].items()}
    assert means["whole"] >= 0.9 and 0.35 <= means["muted"] <= 0.65 and 0.35 <= means["blanked"] <= 0.65, means
    assert len(result["rows"]) == 64
    assert all(len({row[condition]["prompt_tokens"] for condition in means}) == 1 for row in result["rows"])
    assert ["omni_choice", *(f"{mean:.3f}" for mean in means.values())] in [
        line.split()[:4] for line in done.stdout.splitlines()
    ]
    assert len(done.stderr.splitlines()) == 1 and "INFO" not in done.stdout, done.stderr + done.stdout
    return means
