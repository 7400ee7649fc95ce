"""Each shape of row, through the doctor and through real GRPO steps. What the one passes, the other trains."""

import base64
import http.server
import re
import threading
from functools import partial
from pathlib import Path

import datasets
import pytest
from PIL import Image

from tests.support import media
from tests.support.doctor import diagnose, write_recipe
from tests.support.runs import COLOCATE, PLUGIN, PROBES, Trainer, read_lines

FAMILY = "qwen2_5_omni"


def encoded(path):
    return base64.b64encode(Path(path).read_bytes()).decode()


def record(path, embedded):
    return {"bytes": Path(path).read_bytes() if embedded else None, "path": Path(path).name if embedded else path}


def parts(kind, value):
    return {"messages": [{"role": "user", "content": [{"type": kind, kind: value}, {"type": "text", "text": "?"}]}]}


@pytest.fixture
def shapes(tmp_path):
    """Each shape's name, its row, and the start of its fault if it has one."""
    png, wav = media.picture(tmp_path / "a.png", 64, 64), media.wave(tmp_path / "a.wav", 1)
    mp4, spaced = media.clip(tmp_path / "a.mp4"), media.clip(tmp_path / "my clip.mp4")
    frames = [media.picture(tmp_path / f"{seed}.jpg", 64, 64, seed) for seed in range(3)]
    other, sliver = media.picture(tmp_path / "b.png", 96, 160), media.picture(tmp_path / "sliver.png", 10, 3000)
    Image.new("RGBA", (64, 64)).save(clear := tmp_path / "clear.png")
    turns = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user", "assistant")]
    tool = {"type": "function", "function": {"name": "f", "description": "d", "parameters": {"type": "object"}}}
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        yield {
            "frames": (media.row("<video>", videos=[frames]), None),
            "frames of mixed sizes": (media.row("<video>", videos=[[frames[0], other]]), None),
            "sound record, embedded": (media.row("<audio>", audios=[record(wav, True)]), None),
            "sound record, by path": (media.row("<audio>", audios=[record(wav, False)]), None),
            "video record": (media.row("<video>", videos=[record(mp4, True)]), None),
            "image record": (media.row("<image>", images=[record(png, True)]), None),
            "raw bytes": (media.row("<audio>", audios=[Path(wav).read_bytes()]), None),
            "base64": (media.row("<audio><image>", audios=[encoded(wav)], images=[encoded(clear)]), None),
            "data URL": (media.row("<video>", videos=["data:video/mp4;base64," + encoded(mp4)]), None),
            "file URL": (media.row("<video>", videos=[Path(spaced).as_uri()]), None),
            "URL": (media.row("<audio>", audios=[f"http://127.0.0.1:{web.server_port}/a.wav"]), None),
            "one path, no list, no tag": (media.row("", audios=wav), None),
            "content parts": (parts("image", png), None),
            "frames as a content part": (parts("video", frames), None),
            "img tag": (media.row(f"<img>{png}</img>"), None),
            "earlier turns and a reference answer": ({"messages": turns}, None),
            "tools": (media.row("", tools=[tool]), None),
            "a span": (media.row("<video>", videos=[mp4], chat_template_kwargs={"video_start": 0.3}), None),
            "a span past the end": (
                media.row("<video>", videos=[mp4], chat_template_kwargs={"video_start": 9}),
                "sampled",
            ),
            "sliver": (media.row("<image>", images=[sliver]), "3000 x 10"),
            "a picture for a sound": (media.row("<audio>", audios=[png]), "has no audio"),
            "missing": (media.row("<audio>", audios=["clips/abcd"]), "clips/abcd: it does not exist"),
            "samples": (media.row("<audio>", audios=[{"array": [0.0] * 9, "sampling_rate": 16000}]), "is no path"),
            "media given twice": (parts("audio", wav) | {"audios": [wav]}, "AssertionError"),
            "too many images": (media.row("<image>" * 3, images=[png] * 3), "admits 2"),
        }
        web.shutdown()


def named(name, row):
    """The name goes into the prompt, which is how a run's records show the row."""
    *earlier, last = [dict(message) for message in row["messages"]]
    asked = earlier[-1] if last["role"] == "assistant" else last
    content = asked["content"]
    asked["content"] = (
        f"[{name}]{content}" if isinstance(content, str) else [{"type": "text", "text": f"[{name}]"}, *content]
    )
    return row | {"messages": [*earlier, last], "solution": "A"}


def write(folder, name, row):
    """A file for each, since a column has one type. Bytes need Parquet."""
    path = folder / re.sub(r"\W+", "-", name)
    try:
        return media.write_rows(path.with_suffix(".jsonl"), [row])
    except TypeError:
        datasets.Dataset.from_list([row]).to_parquet(path.with_suffix(".parquet"))
        return path.with_suffix(".parquet")


@pytest.mark.exhaustive
@pytest.mark.xdist_group("qwen2_5")
@pytest.mark.parametrize("mode", ["server", "colocate"])
def test_the_doctor_and_the_trainer_agree(mode, shapes, request, miniature, tmp_path):
    files = {name: write(tmp_path, name, named(name, row)) for name, (row, _) in shapes.items()}
    limits = COLOCATE | {"vllm_limit_mm_per_prompt": {"image": 2}}
    flags = limits if mode == "colocate" else request.getfixturevalue("qwen2_5_server").flags
    flags = flags | {
        "external_plugins": [PROBES, PLUGIN, str(Path(PROBES).with_name("any_rows.py"))],
        "per_device_train_batch_size": 2 * len(files),
        "max_steps": 2,
        "log_completions": True,
    }
    with Trainer(tmp_path / "train", miniature(FAMILY), FAMILY, list(files.values()), **flags) as run:
        for name, (_, fault) in shapes.items():
            recipe = write_recipe(tmp_path, miniature(FAMILY), FAMILY, f"{files[name]}#2", **limits)
            found = diagnose(recipe)
            assert fault in found.render() and not found.ok if fault else found.ok, (name, found)
        run.finish().assert_on_policy([1, 2])

    trained = "".join("".join(line["prompt"]) for line in read_lines(run.output / "completions.jsonl"))
    lost = [f"{r['row']} {r['file']}: {r['reason']}" for r in run.quarantined]
    lost += [f"{event['row']} {event['cause']}" for event in run.events("replaced")]
    for name, (_, fault) in shapes.items():
        assert (f"[{name}]" in trained) == (fault is None), name
        assert [fault in text for text in lost if f"[{name}]" in text] == ([True] if fault else []), name
    assert {Path(record["file"]).name for record in run.quarantined} == {"a.mp4", "sliver.png", "a.png", "abcd"}


def test_a_csv_files_solutions_stay_as_typed(miniature, tmp_path):
    (table := tmp_path / "rows.csv").write_text("query,solution\nAgent?,007\nHalf?,0.50\n")
    assert (
        diagnose(write_recipe(tmp_path, miniature(FAMILY), FAMILY, table, reward_funcs=["omni_label"])).findings == []
    )
    flags = {"reward_funcs": ["spread", "omni_label"], "log_completions": True, "max_steps": 1}
    run = Trainer(tmp_path, miniature(FAMILY), FAMILY, table, **flags).finish()
    assert set(read_lines(run.output / "completions.jsonl")[0]["solution"]) == {"007", "0.50"}


@pytest.mark.exhaustive
def test_without_vllm_too_a_row_that_cannot_be_encoded_costs_only_itself(miniature, kinds, tmp_path):
    numbers = media.write_rows(tmp_path / "numbers.jsonl", [{"query": "How many?", "solution": 3}])
    bad = media.write_rows(tmp_path / "bad.jsonl", [kinds["image"] | {"chat_template_kwargs": {"max_pixels": "many"}}])
    plugins = [PROBES, PLUGIN, str(Path(PROBES).with_name("any_rows.py"))]
    run = Trainer(tmp_path, miniature(FAMILY), FAMILY, [numbers, bad], max_steps=1, external_plugins=plugins).finish()
    assert ["cannot be encoded (TypeError" in event["cause"] for event in run.events("replaced")] == [True]
    assert {prompt[0] for prompt in run.rewarded()[0]["prompts"]} == {"How many?"}


@pytest.mark.exhaustive
def test_an_overlong_evaluation_row_is_left_out_and_listed(miniature, tmp_path):
    rows = media.write_rows(tmp_path / "rows.jsonl", [media.row("Training?")] * 2)
    held_out = media.write_rows(tmp_path / "val.jsonl", [media.row("Held out?"), media.row("Long " * 50)])
    flags = {"val_dataset": [str(held_out)], "eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 2}
    flags |= {"truncation_strategy": "delete", "max_length": 100, "max_steps": 1}
    run = Trainer(tmp_path, miniature(FAMILY), FAMILY, rows, **flags).finish()
    evaluated = {prompt[0] for rollout in run.rewarded() if rollout["step"] == 2 for prompt in rollout["prompts"]}
    assert evaluated == {"Held out?"}
    assert ["the row 'Long Long" in event["cause"] for event in run.events("left_out")] == [True]
