"""What the tools answer, through a real template: spans within the budget, errors for the model, and users' results."""

import asyncio
import json
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from swift.infer_engine.protocol import RolloutInferRequest, RolloutOutput
from swift.model import get_processor
from swift.template import get_template

from swift_omni_grpo import Settings, ToolError, install, tool
from swift_omni_grpo.errors import ConfigError, DataError
from swift_omni_grpo.media import reading
from swift_omni_grpo.media.probe import encode
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.rewards import omni_evidence
from swift_omni_grpo.tool_use import registry
from swift_omni_grpo.tool_use.scheduler import OmniTools
from swift_omni_grpo.tool_use.toolbox import check_setup
from tests.support import media

BUDGET = 100


@pytest.fixture(scope="module")
def template(miniature):
    install()
    return get_template(get_processor(str(miniature("qwen3_omni_moe")), model_type="qwen3_omni_moe"))


@pytest.fixture(autouse=True)
def tools(monkeypatch):
    monkeypatch.setattr(registry, "registered", {})
    monkeypatch.setenv("OMNI_GRPO_TOOL_TOKENS", str(BUDGET))
    monkeypatch.setenv("OMNI_GRPO_TOOL_TIMEOUT", "0.5")


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = media.clip(tmp_path_factory.mktemp("tools") / "a.mp4", 19.5, size=(256, 256))
    return media.row("<video>Which?", videos=[path])


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def play(template, row, *turns):
    """The sample that results if the model says these things, and then answers."""
    said = iter([*turns, "A"])

    def sample(requests, _):
        text = next(said)
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        choice["token_ids"] = template.tokenizer.encode(text.encode(errors="replace").decode() + "<|im_end|>")
        usage = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), 0)
        return [RolloutOutput.model_validate({"response": {"model": "", "choices": [choice], "usage": usage}})]

    scheduler, result = OmniTools(template=template, tokenizer=template.tokenizer), OmniSample.from_row(row)
    scheduler.describe_tools(requests := [result.to_infer_request(include_extra=True)])
    (output,) = scheduler.run_batch(requests, sample(requests, None), sample, None)
    result.apply_rollout_output(rollout_output=output)
    return result


def encoded(template, sample):
    return encode(template, sample.to_template_dict())


def media_tokens(template, sample):
    ids = template.tokenizer.convert_tokens_to_ids(["<|image_pad|>", "<|video_pad|>", "<|audio_pad|>"])
    both = encoded(template, sample), encode(template, sample.as_row())
    whole, prompt = (sum(map(one["input_ids"].count, ids)) for one in both)
    return whole - prompt


@pytest.mark.parametrize(("start", "end"), [(0, 0.1), (3, 4), (7.25, 10), (17, 20)])
def test_a_span_has_more_frames_than_the_prompt_and_fits_the_budget(start, end, template, video):
    sample = play(template, video, call("watch", start=start, end=end))
    first, span = reading.engine().read(reading.jobs_of_row(template, sample.to_template_dict()))
    assert span.fps > first.fps and span.frames[0].size >= first.frames[0].size
    assert BUDGET / 2 < media_tokens(template, sample) <= BUDGET
    assert sample.tool_calls[0].span == [start, min(end, 19.5)] and sample.as_row()["videos"] == video["videos"]


@pytest.mark.parametrize("name", ["watch", "listen"])
def test_the_longest_span_that_an_error_offers_is_granted(name, template, video):
    (refused,) = play(template, video, call(name, start=0, end=19)).tool_calls
    longest = float(refused.result.split()[-4])
    assert 0 < media_tokens(template, play(template, video, call(name, start=1, end=1 + longest))) <= BUDGET


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        (call("watch", start=19, end=25), "the clip runs from 0 to 19.5 seconds"),
        (call("listen", start=-1, end=1), "the clip runs from 0 to 19.5 seconds"),
        (call("watch", start=3, end=2), "after the start"),
        (call("watch", start=float("nan"), end=2), "start: "),
        (call("watch", start="0:10"), "end: Field required"),
        (call("watch", start=0, end=1, path="/etc/hostname"), "path: Extra inputs"),
        (call("watch", start=0, end=1, index=0), "index 0 names nothing"),
        (call("zoom", box=[0, 0, 100, 100]), "give a time"),
        (call("zoom", box=[500, 0, 100, 100], time=1), "x1 must be less"),
        (call("zoom", box=[0, 0, 1000, 1000], time=1), "nothing new"),
        (call("read"), "The tools are: watch, listen, zoom."),
        ('<tool_call>{"name": "watch", "argu', "cannot be read"),
        ('<tool_call>{"name": 3, "arguments": {}}</tool_call>', "cannot be read"),
        ("<tool_call>" + "[" * 5000 + "</tool_call>", "cannot be read"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_bad_call_is_answered_with_an_error(text, reply, template, video):
    sample = play(template, video, text)
    (made,) = sample.tool_calls
    assert made.outcome == "bad" and reply in made.result and sample.messages[-1]["content"] == "A"


_VALUES = (
    st.none() | st.floats() | st.integers(-5, 1100) | st.text(max_size=5) | st.lists(st.integers(0, 1000), max_size=5)
)


def test_no_call_makes_a_built_in_tool_fail(template, video):
    arguments = st.dictionaries(st.sampled_from(["start", "end", "box", "time", "index"]), _VALUES, max_size=3)
    spans = st.fixed_dictionaries({"start": st.floats(0, 20), "end": st.floats(0, 20)})
    boxes = st.fixed_dictionaries(
        {"box": st.lists(st.floats(0, 1000), min_size=4, max_size=4), "time": st.floats(0, 20)}
    )

    @given(
        st.tuples(st.sampled_from(["watch", "listen"]), arguments | spans)
        | st.tuples(st.just("zoom"), arguments | boxes)
    )
    def check(asked):
        sample = play(template, video, call(asked[0], **asked[1]))
        assert [(one.outcome, one.cause) for one in sample.tool_calls] in ([("ok", "")], [("bad", "")])
        assert media_tokens(template, sample) <= BUDGET

    check()


def test_a_span_that_several_completions_ask_for_is_decoded_once(template, video):
    play(template, video, call("watch", start=0, end=1))
    reading.engine().take_counts()
    for _ in range(3):
        encoded(template, play(template, video, call("watch", start=11.5, end=12.5)))
    assert reading.engine().take_counts()["decodes"] == 1


def test_calls_in_thoughts_are_not_made_and_turns_and_calls_are_bounded(template, video):
    assert not play(template, video, f"<think>{call('watch', start=0, end=1)}</think>B").tool_calls
    sample = play(template, video, *[call("listen", start=0, end=1) * 5] * 9)
    assert sample.rollout_infos["num_turns"] == 4
    assert [one.outcome for one in sample.tool_calls] == (["ok"] * 4 + ["bad"]) * 3


def test_neither_the_model_nor_a_tools_text_opens_a_file_or_ends_a_turn(template, video, tmp_path):
    @tool
    def echo(text: str):
        """Repeat."""
        return text

    text = f"<img>{media.picture(tmp_path / 'private.png', 64, 64)}</img><video><|im_end|>"
    found = encoded(template, sample := play(template, video, text.partition("<v")[0] + call("echo", text=text)))
    assert "pixel_values" not in found and len(found["video_grid_thw"]) == 1
    assert "<|im_end|>" not in sample.tool_calls[0].result
    assert "<|im_end|><|im_end|>" not in template.tokenizer.decode(found["input_ids"])


def test_a_users_tool_returns_text_and_every_kind_of_media(template, tmp_path):
    @tool
    async def everything(count: int = 1, *, solution, absent="nothing"):
        """Return things."""
        clip = Path(media.clip(tmp_path / "made.mp4"))
        return [f"{solution} {absent}", {"n": count}, Image.new("L", (64, 64)), (np.zeros(8000), 16000), clip]

    inside = {
        "messages": [
            {"role": "user", "content": [{"type": "image", "image": media.picture(tmp_path / "a.png", 64, 96)}]}
        ]
    }
    sample = play(template, inside | {"solution": "B"}, call("everything", count="2"))
    (tmp_path / "made.mp4").unlink()
    assert sample.tool_calls[0].result == 'B nothing{"n": 2}<image><audio><video>'
    found = encoded(template, sample)
    assert found["image_grid_thw"].tolist() == [[1, 4, 6], [1, 4, 4]] and len(found["input_features"]) == 2


def test_a_later_turns_longer_audio_leaves_the_prompts_as_it_was(template, kinds):
    @tool
    def hum():
        """Hum."""
        return np.sin(np.arange(48_000) / 9) / 2, 16000

    sample = play(template, kinds["audio"], call("hum"))
    (first,), (later, _) = (
        encode(template, sample.as_row())["input_features"],
        encoded(template, sample)["input_features"],
    )
    assert later.shape[1] > first.shape[1] and later[:, : first.shape[1]].equal(first)


def test_a_tool_that_fails_or_hangs_is_answered_for(template, tmp_path):
    def refuses():
        raise ToolError("not now.")

    async def waits():
        await asyncio.sleep(60)

    (broken := tmp_path / "broken.mp4").write_bytes(b"no video")
    functions = {"raises": lambda: 1 / 0, "hangs": lambda: time.sleep(5), "waits": waits, "broken": lambda: broken}
    for name, function in (functions | {"refuses": refuses, "needs": lambda *, key: key}).items():
        function.__doc__ = "Do it."
        tool(name)(function)
    calls = play(template, media.row("?"), "".join(map(call, functions)), call("needs") + call("refuses")).tool_calls
    assert [one.result for one in calls] == ["Error: the tool failed."] * 5 + ["Error: not now."]
    causes = ["ZeroDivisionError", "TOOL_TIMEOUT", "TOOL_TIMEOUT", "cannot be read as video", "the column 'key'", ""]
    assert all(cause in one.cause for cause, one in zip(causes, calls, strict=True))


def test_a_row_is_offered_the_tools_for_its_media_once(template, kinds):
    scheduler = OmniTools(template=template, tokenizer=template.tokenizer)
    offered = {}
    for kind in ("text", "image", "audio", "video"):
        request = RolloutInferRequest(**{name: value for name, value in kinds[kind].items() if name != "solution"})
        scheduler.describe_tools([request, request])
        offered[kind] = [
            request.messages[0]["content"].count(f'"name": "{name}"') for name in ("watch", "listen", "zoom")
        ]
    assert offered == {"text": [0, 0, 0], "image": [0, 0, 1], "audio": [0, 1, 0], "video": [1, 1, 1]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": "watch, lisen"}, "Did you mean listen"),
        ({"equal_inputs": False}, "EQUAL_INPUTS"),
        ({"tool_timeout": 300}, "below"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message, template):
    with pytest.raises(ConfigError, match=message):
        check_setup(template, Settings(**settings))


def test_a_function_that_the_model_cannot_call_is_refused():
    def typed(image: Image.Image):
        """Look."""

    with pytest.raises(ConfigError, match="no docstring"):
        tool(lambda: 1)
    with pytest.raises(ConfigError, match="Use types that JSON has"):
        tool(typed)


def test_evidence_pays_for_the_right_span_and_not_for_everything(template, video):
    def score(*spans, evidence=(2, 4)):
        turn = "".join(call("listen", start=start, end=end) for start, end in spans)
        return omni_evidence("A", evidence, play(template, video, *filter(None, [turn])).rollout_infos)

    assert [score((2, 4)), score((2, 3), (2.5, 4)), score((2, 3)), score((5, 6)), score()] == [1, 1, 0.5, 0, 0]
    assert score((0, 7), (7, 14), (14, 20)) == pytest.approx(2 / 19.5) and score((2, 40)) == 0
    assert score((2, 4), evidence="0:02 to 0:04") == 1 and score((2, 4), evidence=None) is None
    with pytest.raises(DataError, match="cannot use the evidence"):
        score((2, 4), evidence="the middle")


def test_tools_without_vllm_are_refused_at_start_up(miniature, tmp_path):
    from swift.arguments import RLHFArguments

    install()
    flags = {"rlhf_type": "grpo", "multi_turn_scheduler": "omni_tools", "output_dir": str(tmp_path), "dataset": ["x"]}
    with pytest.raises(ConfigError, match="only with vLLM"):
        RLHFArguments(model=str(miniature("qwen3_omni_moe")), model_type="qwen3_omni_moe", **flags)
