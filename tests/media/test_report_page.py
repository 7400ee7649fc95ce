"""The report's frames and audio, from real files, and the page in a real browser."""

import base64
import io
import os
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from swift_omni_grpo.rollout.sample_file import SampleFile
from swift_omni_grpo.tools.report.page import write_report
from swift_omni_grpo.utils.events import EventLog
from tests.support import flashes, media
from tests.support.report import CHROMIUM, append, browser, group, log_step, start_run, text_of

pytestmark = pytest.mark.xdist_group("media")
MARKUP = "\"'><img src=x onerror=console.error(1)><script>console.error(2)<\\script>{{ 7*7 }}&amp;"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """Markup in every text that a model or a data set supplies, and media of every kind and fate."""
    folder = tmp_path_factory.mktemp("report")
    run = start_run(folder / f"run{MARKUP}", steps=5, model=MARKUP)
    log_step(run, 6, {f"rewards/{MARKUP}/mean": 1, f"omni/seconds/{MARKUP}": 1, "remaining_time": MARKUP})
    EventLog(run / "omni_grpo").record(MARKUP, step=1, cause=f"event</p>{MARKUP}", **{MARKUP: MARKUP})
    append(run / "omni_grpo" / "quarantine.jsonl", {"format": 1, "file": MARKUP, "reason": MARKUP, "row": MARKUP})
    os.mkfifo(folder / "never.mp4")
    options = flashes.job("video", request={"video_start": 2, "video_end": 5, "nframes": 6}).options
    item = lambda kind, place: {"kind": kind, "sources": [{"location": str(place)}], "options": options}  # noqa: E731
    image = base64.b64encode(Path(media.picture(folder / "a.png", 40, 900)).read_bytes()).decode()
    good = [
        item("video", flashes.write(folder / f"{MARKUP}.mp4")),
        item("audio", media.wave(folder / "long.wav", 61)),
        {"kind": "image", "sources": [{"content": image}]},
        {"kind": "video", "sources": [{"location": media.clip(folder / "mute.mp4", sound=None)}]},
    ]
    bad = [item("video", place) for place in (folder / "gone.mp4", folder / "never.mp4", "http://127.0.0.1:1/a?key=k1")]
    file = SampleFile(run / "omni_grpo")
    texts = {"prompt": [{"role": "user", "content": f"prompt{MARKUP}"}], "solution": MARKUP, "reward_names": [MARKUP]}
    file.write(1, 10, group(f"completion</div>{MARKUP}" + "w" * 500) | texts | {"media": good})
    file.write(2, 10, group("\0") | {"media": [*bad, {"kind": "image", "sources": []}]})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMNI_GRPO_DECODE_TIMEOUT", "4")
        return write_report(run).path


def embedded(page, kind):
    return [io.BytesIO(base64.b64decode(data)) for data in re.findall(rf'"data:{kind}/\w+;base64,([^"]+)"', page)]


def test_frames_and_audio_are_those_of_the_recorded_job(page):
    html = page.read_text()
    # Of seconds 2 to 5, with the flash and the beep from 3 to 3.5.
    frames = [np.asarray(Image.open(file)) for file in embedded(html, "image")[:6]]
    assert [frame[-10:].mean() > 200 for frame in frames] == [False, False, True, False, False, False]
    audio, rate = soundfile.read(embedded(html, "audio")[0])
    loud = np.flatnonzero(np.abs(audio) > 0.2) / rate
    assert (len(audio) / rate, loud[0], loud[-1]) == pytest.approx((3, 1, 1.5), abs=0.1)
    for expected in (
        "6 frames of 96 x 64", "as the model got it", "61 s of audio (the first 60 s play)", "900 x 40",
        "no audio track; a preview, not the model's own input", "Not shown: it does not exist",
        "Not shown: it was not read within 4 s", "--fetch-urls downloads it", "is not kept", "\u2400",
    ):  # fmt: skip
        assert expected in text_of(html)
    assert "key=k1" not in html and "<script" not in html and "<img src=x" not in html


@pytest.mark.skipif(not CHROMIUM, reason="no Chromium is on PATH; scripts/install-chromium.sh installs it")
def test_it_opens_in_chromium_with_no_network_and_no_console_error(page):
    complaints, requests = [], []
    with browser() as chromium:
        tab = chromium.new_context(offline=True).new_page()
        tab.on("console", lambda message: complaints.append(message.text))
        tab.on("pageerror", complaints.append)
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(page.as_uri())
        text = tab.inner_text("body")
        assert all(f"{place}{MARKUP}" in text for place in ("run", "prompt", "completion</div>", "event</p>"))
        assert tab.locator("script").count() == 0 and tab.locator("#curves .line").count() >= 5
        assert tab.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 11
        tab.click("h1")  # a browser plays nothing before a gesture
        play = "async audio => { await audio.play(); return [audio.paused, Math.round(audio.duration)] }"
        assert tab.locator("audio").first.evaluate(play) == [False, 3]
        backgrounds = set()
        for width, scheme in ((1280, "light"), (360, "dark")):
            tab.set_viewport_size({"width": width, "height": 800})
            tab.emulate_media(color_scheme=scheme)
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
            backgrounds.add(tab.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2 and not complaints
        assert [url for url in requests if not url.startswith("data:")] == [tab.url]
