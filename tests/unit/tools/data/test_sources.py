"""Each kind of source, and files as people save them."""

import csv
import datetime
import io
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from swift_omni_grpo.tools.data import reader
from swift_omni_grpo.tools.data.convert import Conversion, Request
from swift_omni_grpo.tools.data.sources import open_source
from swift_omni_grpo.tools.data.tables import table_rows
from tests.support import media, sources
from tests.support.hub import hub, librispeech
from tests.support.sources import WORDS, convert

REPOSITORY = Path(__file__).parents[4]


def prompt(row):
    return row["messages"][0]["content"]


@pytest.mark.parametrize("name", ["parquet", "table", "tsv", "with_metadata", "shards", "nemo", "kaldi"])
def test_audio_and_its_words_make_a_transcription_task(name, tmp_path):
    result = convert(tmp_path, *getattr(sources, name)(tmp_path))
    assert result.exit_code == 0 and "--reward_funcs omni_wer" in result.output and "Warning" not in result.output
    assert [row["solution"] for row in result.rows] == WORDS
    assert {(prompt(row), row["problem_type"]) for row in result.rows} == {("<audio>Transcribe the speech.", "ASR")}
    for at, row in enumerate(result.rows):
        heard, is_span = soundfile.read(*row["audios"])[0], name in ("nemo", "kaldi")
        expected = media.sweep(4, 16000, 0)[at * 16000 :][:8000] if is_span else media.sweep(0.5, 16000, at)
        np.testing.assert_allclose(heard, expected, atol=1e-4)
    kept = {"parquet": {"id": "0", "accent": "n"}, "shards": {"id": "utt0", "speaker": "p1"}, "kaldi": {"id": "u0"}}
    if name in ("nemo", "kaldi"):
        assert {row.pop("recording") for row in result.rows} == {str(tmp_path / "long.wav")}
    others = {
        key: value
        for key, value in result.rows[0].items()
        if key not in ("messages", "audios", "solution", "problem_type")
    }
    assert others == kept.get(name, {})


def test_labels_are_named_and_listed(tmp_path):
    source, *split = sources.hub_layout(tmp_path)
    assert "has the splits train, test. Choose one with --split" in convert(tmp_path, source).output
    rows = convert(tmp_path, source, *split).rows
    assert [row["solution"] for row in rows] == ["dog", "cat", "cat", "dog"] and "are: cat, dog." in prompt(rows[0])
    assert Path(*rows[3]["images"]).read_bytes() == (tmp_path / "3.png").read_bytes()
    (tmp_path / "folders").mkdir()
    rows = convert(tmp_path, *sources.labelled(tmp_path / "folders")).rows
    assert [(row["id"], row["solution"]) for row in rows[1:3]] == [("no/1.wav", "no"), ("yes/2.wav", "yes")]


def test_embedded_videos_with_options(tmp_path):
    rows = convert(tmp_path, *sources.saved_to_disk(tmp_path)).rows
    assert [row["solution"] for row in rows] == list("ABBA") and rows[0]["options"] == ["A. red", "B. blue"]
    assert Path(*rows[1]["videos"]).read_bytes() == (tmp_path / "1.mp4").read_bytes()


def test_a_parquet_file_is_never_read_far_ahead(tmp_path):
    table = pa.table({"audio": [os.urandom(10_000) for _ in range(100)], "sentence": ["x"] * 100})
    pq.write_table(pa.concat_tables([table] * 60), tmp_path / "rows.parquet", row_group_size=100)
    before, rows = pa.total_allocated_bytes(), open_source(Request(str(tmp_path / "rows.parquet"))).rows()
    assert max(pa.total_allocated_bytes() - before for _ in rows) < 10_000_000


def from_hub(endpoint, folder, *arguments):
    """Run a command in a process of its own, whose Hub is the stand-in at `endpoint`."""
    env = {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "0", "HF_HOME": str(folder / "home"), "no_proxy": "*"}
    env |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": str(REPOSITORY)}
    # Nor may it ask the Hub's other host for a data set's features.
    program = "import datasets.config as c; c.USE_PARQUET_EXPORT = False; from swift_omni_grpo.cli import app; app()"
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, env=os.environ | env, cwd=folder, capture_output=True, text=True)


@pytest.mark.waits
def test_a_hub_id(tmp_path):
    with hub("someone/pets", sources.hub_layout(tmp_path)[0]) as endpoint:
        found = from_hub(endpoint, tmp_path, "convert", "someone/pets", "--split", "train")
        absent = from_hub(endpoint, tmp_path, "convert", "someone/else", "--split", "train")
    assert "Wrote 4 rows" in found.stdout and (tmp_path / "pets.train.swift.jsonl").exists(), found.stderr
    assert "someone/else is no file here, and from the Hub it cannot be read" in absent.stderr


@pytest.mark.waits
def test_the_docs_hub_example(tmp_path):
    (command,) = re.findall("^omni-grpo (convert openslr/.*)", (REPOSITORY / "docs/data.md").read_text(), re.M)
    with hub("openslr/librispeech_asr", librispeech(tmp_path)) as endpoint:
        result = from_hub(endpoint, tmp_path, *shlex.split(command))
    assert "--reward_funcs omni_wer" in result.stdout and "Warning" not in result.stderr, result.stderr
    rows = list(map(json.loads, (tmp_path / "dev.jsonl").read_text().splitlines()))
    assert [row["solution"] for row in rows] == [f"CLEAN VALIDATION {at}" for at in range(2)]
    for at, row in enumerate(rows):
        assert Path(*row["audios"]).read_bytes() == (tmp_path / f"2277-149896-000{at}.flac").read_bytes()


CLEAN = 'audio,start,end,sentence\nlong.wav,0.5,1.25,"Yes, ""007"""\nlong.wav,2,3,NA\n'


@pytest.fixture
def from_text(tmp_path):
    media.wave(tmp_path / "long.wav", 4)

    def run(content, *flags, name="rows.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return convert(tmp_path, tmp_path / name, *flags)

    return run


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Recordings, May\n,,,\n\n" + CLEAN.replace("NA\n", "NA\n,,,\n"),
        'sep=;\n Audio ;START;End;Sentence;\n.\\long.wav;0,5;1,25;"Yes, ""007""";\nlong.wav;0:02;3;NA;\n',
        'audio;start;end;sentence;"Tags: a, b, c, d, e, f"\nlong.wav;0.5;1.25;"Yes, ""007""";\nlong.wav;2;3;NA;\n',
        'audio,start,end,sentence,tags (a;b|c)\nlong.wav,0.5,1.25,"Yes, ""007""",\nlong.wav,2,3,NA,\n',
        'audio\tstart\tend\tsentence\rlong.wav\t0.5\t1.25\tYes, "007"\rlong.wav\t2\t3\tNA',
    ],
)
def test_a_table_as_spreadsheets_save_it(from_text, text):
    clean = from_text(CLEAN).rows
    assert [row["solution"] for row in clean] == ['Yes, "007"', "NA"] and from_text(text).rows == clean


def test_usual_names_in_a_cell_make_no_header(from_text):
    (row,) = from_text('audio,caption\nlong.wav,"sound, text, image, video; audio; label; file"\n').rows
    assert row["solution"].startswith("sound, text")


def workbook(path, **sheets):
    """Save sheets of rows, in which a cell is a value, or a value with its number format."""
    book = openpyxl.Workbook()  # its first sheet stays empty
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for line, row in enumerate(rows, 1):
            for column, cell in enumerate(row, 1):
                value, shown_as = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(line, column, value).number_format = shown_as
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("text", "typed"),
    [
        ("answer\nTRUE\nFALSE", [[True], [False]]),
        ("label\nTRUE\nFALSE", [[True], [False]]),
        ("answer\n3\n0.3\n-2", [[3.0], [0.1 + 0.2], [(-2, "0.00")]]),
        ("A,B,answer\n50%,7.5%,B\n1,50,A", [[(0.5, "0%"), (0.075, "0.0%"), "B"], [1, (50, '0"%"'), "A"]]),
        ("id,a0,a1,answer\n007,x,y,0\n12,x,y,1", [[(7, "000"), "x", "y", 0], [12, "x", "y", 1]]),
        ("start,end\n0:01.5,1:02", [[(datetime.time(0, 0, 1, 500_000), "mm:ss.0"), (datetime.time(1, 2), "h:mm")]]),
    ],
)
@pytest.mark.parametrize("is_tidy", [True, False])
def test_a_workbook_as_people_save_it(from_text, tmp_path, text, typed, is_tidy):
    first, *lines = text.splitlines()
    flags = ["--task", "label"] * (first == "label")
    clean = from_text("\n".join([f"audio,question,{first}", *(f"long.wav,What?,{line}" for line in lines)]), *flags)
    header, rows = ["audio", "question", *first.split(",")], [["long.wav", "What?", *cells] for cells in typed]
    if not is_tidy:
        header, *rows = ([None, one[0], None, *one[1:], ""] for one in ([f" {name.upper()}" for name in header], *rows))
        rows = [[], *rows[:1], [None, " "], *rows[1:], [], [(None, "0%")]]
    titles = [] if is_tidy else [["Audio, and a question for each"], ["Exported", datetime.date(2024, 5, 1)], []]
    result = convert(tmp_path, workbook(tmp_path / "rows.xlsx", Rows=[*titles, header, *rows]), *flags)
    assert result.rows == clean.rows and len(result.rows) == len(typed), result.output


@pytest.mark.parametrize(
    ("sheets", "cause"),
    [
        ({}, "holds no rows"),
        ({"Train": [["audio"]], "Test": [["audio"]]}, "has the sheets Train, Test. Choose one with --split"),
        ({"Rows": [["long.wav", "hello"]]}, "has no header with a usual name"),
        ({"Rows": [["Title"], [], ["audio", "text"], [], ["long.wav", "=1+1"]]}, "line 5: its transcript is empty"),
        ({"Rows": [["audio", "text"], ["long.wav", "Yes", "sir"]]}, "line 2: it has 3 cells under 2 headings"),
    ],
)
def test_a_workbook_that_cannot_be_read_gets_its_cause(tmp_path, sheets, cause):
    result = convert(tmp_path, workbook(tmp_path / "rows.xlsx", **sheets))
    assert result.rows is None and cause in result.output


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("NA", "café").encode("cp1252"), "line 3: the text is not UTF-8"),
        (CLEAN.encode("utf-16"), "line 1: the text is not UTF-8"),
        (CLEAN.replace("NA", "No, sir"), "line 3: it has 5 cells under 4 headings"),
        (CLEAN.replace("NA", '"No'), "line 3: its quotes do not pair up"),
        (CLEAN.replace(",2,", ',"1,250",'), "line 3: its start is '1,250'"),
        (CLEAN.replace(",2,3", ",5,6"), "line 3: its span starts at 5 s"),
        (CLEAN.replace(",2,3", ",3,2"), "line 3: its span must end after it starts"),
        (CLEAN.replace("start", "Audio"), "two columns are named 'audio'"),
        ("a.wav|hello\n", "has no header with a usual name"),
        ("audio,answer\nlong.wav,x\n", "has answers, but no question"),
        (b"PK\x03\x04", "save the sheet as CSV"),
        (b"PAR1 cut short", "Parquet"),
        ("version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
    ],
)
def test_what_cannot_be_read_gets_its_cause_and_leaves_nothing(from_text, content, cause, tmp_path):
    result = from_text(content)
    assert result.exit_code == 1 and cause in result.output and not list(tmp_path.glob("out/*"))


def test_a_span_past_the_end_draws_a_warning(from_text):
    result = from_text(CLEAN.replace("2,3,NA", "3.5,9,NA"))
    assert "line 3: it ends at 9 s, and " in result.output and soundfile.info(*result.rows[1]["audios"]).duration == 0.5


def test_an_empty_transcript_is_evaluated_but_never_trained_on(from_text, tmp_path):
    result = from_text(text := CLEAN.replace("NA", ""))
    assert result.rows is None and "line 3: its transcript is empty" in result.output
    assert len(from_text(text, "--skip-bad").rows) == 1
    rows = Conversion(Request(str(tmp_path / "rows.csv")), tmp_path).as_swift_reads()
    assert [row.values["solution"] for row in rows] == ['Yes, "007"', ""]


@pytest.mark.parametrize("ending", ["mp3", "flac", "ogg"])
def test_a_span_of_a_compressed_file(from_text, tmp_path, ending):
    whole = soundfile.read(media.wave(tmp_path / f"a.{ending}", 20))[0]
    (row,) = from_text(f"audio,start,end,text\na.{ending},15,16,x\n").rows
    np.testing.assert_allclose(soundfile.read(*row["audios"])[0], whole[240_000:256_000], atol=0.01)


@pytest.mark.parametrize(
    ("answers", "flags", "expected"),
    [
        (["rain", "A Bell"], [], "CA"),
        (["(c)", "A"], [], "CA"),
        (["2", "0"], [], "CA"),
        (["3", "1"], [], "CA"),
        (["2", "1"], [], "may name the right option in two ways"),
        (["2", "1"], ["--columns", "answer=answer_number"], "BA"),
        (["rain", "snow"], [], "line 3: the answer 'snow' is not the text of one of its 3 options"),
        (["rain", "rain"], ["--columns", "answr=answer"], "Did you mean answer?"),
    ],
)
def test_the_right_option_however_it_is_named(from_text, answers, flags, expected):
    for header, options in (("A,B,C,D", "a bell,a phone,rain,"), ("choices", "\"['a bell', 'a phone', 'rain']\"")):
        result = from_text(
            f"audio,question,{header},answer\n" + "".join(f"long.wav,?,{options},{a}\n" for a in answers), *flags
        )
        assert "".join(row["solution"] for row in result.rows) == expected if result.rows else expected in result.output


def test_a_command_in_wav_scp_is_never_run(tmp_path):
    (source,) = sources.kaldi(tmp_path)
    (tmp_path / "wav.scp").write_text(f"rec touch {tmp_path}/ran |\n")
    assert "gives a command for rec, and none is run" in convert(tmp_path, source).output
    (tmp_path / "wav.scp").write_text(f"rec flac -c -d -s {tmp_path}/long.wav |\n")
    assert len(convert(tmp_path, source).rows) == 4 and not (tmp_path / "ran").exists()


CELLS = st.text(st.characters(exclude_categories=("Cs", "Cc"), include_characters='\n",;')).map(str.strip).filter(bool)


@given(rows=st.lists(st.tuples(CELLS, CELLS), min_size=1), separator=st.sampled_from(",;"))
def test_any_cell_comes_back_as_it_was_typed(tmp_path_factory, rows, separator):
    path, text = tmp_path_factory.getbasetemp() / "any.csv", io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("audio", "sentence"), *rows])
    path.write_bytes(text.getvalue().encode())
    assert [tuple(row.values.values()) for row in table_rows(path)] == rows


@given(
    rows=st.lists(st.dictionaries(st.text(), st.text() | st.floats(allow_nan=False) | st.booleans())),
    chunk=st.integers(1, 9),
)
def test_json_is_read_alike_wherever_a_chunk_ends(tmp_path_factory, rows, chunk):
    (path := tmp_path_factory.getbasetemp() / "chunks.json").write_text("[" + ",\n".join(map(json.dumps, rows)) + "]")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "_CHUNK", chunk)
        assert [(row.line, row.values) for row in reader.json_rows(path)] == list(enumerate(rows, 1))
