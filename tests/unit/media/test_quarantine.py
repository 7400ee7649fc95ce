import json
from collections import deque

import pytest

from swift_omni_grpo.errors import ConfigError, DataError, MediaError
from swift_omni_grpo.media.job import Source
from swift_omni_grpo.media.lookahead import Lookahead
from swift_omni_grpo.media.quarantine import FILE, Quarantine


def fail(quarantine, *names):
    for name in map(str, names):
        quarantine.add(MediaError(name, "it is empty"), Source(name).identity(), "the row", step=0)
        quarantine.enforce_budget()


def test_a_few_bad_files_at_the_very_start_are_survived(tmp_path):
    quarantine = Quarantine(tmp_path, budget=25)
    fail(quarantine, *range(7))
    quarantine.passed()
    fail(quarantine, *range(25))
    assert len((tmp_path / FILE).read_text().splitlines()) == 25
    with pytest.raises(DataError, match="OMNI_GRPO_MAX_QUARANTINED=25"):
        fail(quarantine, "one more")


def test_a_wrong_media_root_stops_at_once(tmp_path):
    with pytest.raises(DataError, match=r"None of the first 8 .*ROOT_IMAGE_DIR"):
        fail(Quarantine(tmp_path, budget=25), *range(8))


def test_after_a_resume_only_changed_files_and_urls_are_tried_again(tmp_path):
    same, fixed, found = (tmp_path / name for name in ("same.mp4", "fixed.mp4", "found.mp4"))
    same.touch()
    fixed.touch()
    fail(Quarantine(tmp_path / "first", budget=25), same, fixed, found, "http://127.0.0.1/a.mp4")
    fixed.write_text("frames")
    found.write_text("frames")
    resumed = Quarantine(tmp_path / "second", budget=25)
    resumed.resume(tmp_path / "first")
    errors = [resumed.error_of(Source(str(name))) for name in (same, fixed, found, "http://127.0.0.1/a.mp4")]
    assert [error and error.reason for error in errors] == ["it is empty", None, None, None]
    assert str(same) in (tmp_path / "second" / FILE).read_text(), "a second resume must know it too"


def test_a_record_of_the_first_release_holds_for_every_use_and_is_not_counted_again(tmp_path):
    identity = Source("a.mp4").identity()
    record = {"format": 1, "step": 0, "file": "a.mp4", "identity": identity, "row": "the row", "reason": "it is empty"}
    (tmp_path / FILE).write_text(json.dumps(record) + "\n")
    resumed = Quarantine(tmp_path / "resumed", budget=0)
    resumed.resume(tmp_path)
    assert not resumed.add(resumed.error_of(Source("a.mp4"), "video"), identity, "the row", 3, "video")
    resumed.enforce_budget()


def test_a_file_edited_by_hand_or_cut_by_a_crash_still_reads(tmp_path):
    record = json.dumps({"format": 1, "file": "/gone", "identity": "unreadable /gone", "reason": "r"})
    (tmp_path / FILE).write_bytes(f"\ufeff{record}\r\n\r\n{record[:20]}".encode())
    quarantine = Quarantine(tmp_path, budget=1)
    quarantine.resume(tmp_path)
    assert quarantine.error_of(Source("/gone"))
    (tmp_path / FILE).write_text(record)
    quarantine.resume(tmp_path)
    fail(quarantine, "/also gone")
    assert len([json.loads(line) for line in (tmp_path / FILE).read_text().splitlines()]) == 2
    (tmp_path / FILE).write_text(f"{record}\nnonsense\n")
    with pytest.raises(ConfigError, match="line 2"):
        quarantine.resume(tmp_path)


def test_looking_ahead_changes_no_order():
    order, pairs = [1, 1, 2, 2] * 2 + [3, 3, 4, 4] * 2, deque()
    sampler = iter(Lookahead(order, batch_size=4, repeats=2, pairs=pairs))
    first = next(sampler)
    assert list(pairs) == [([1, 1, 2, 2], [3, 3, 4, 4])]
    assert [first, *sampler] == order and pairs[-1] == ([3, 3, 4, 4], [])
