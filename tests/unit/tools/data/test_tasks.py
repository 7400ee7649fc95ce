"""`convert` builds the task that a source poses, or refuses with a command for each reading."""

import csv
import io
import json
import random
import re
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swift_omni_grpo.rewards import lookup
from swift_omni_grpo.rewards.options import read_options
from swift_omni_grpo.tools.data import cells, solutions
from swift_omni_grpo.tools.data.convert import Conversion, Request, digest
from swift_omni_grpo.tools.data.task import TASKS
from tests.support import media, sources
from tests.support.sources import offered, run_offered
from tests.unit.test_cli import invoke

CHOICE, SPAN = "multiple choice", "temporal grounding"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media") / "it's $HOME"
    (folder / "frames").mkdir(parents=True)
    media.clip(folder / "v.mp4", 4, fps=2)
    media.wave(folder / "a.wav", 10)
    for name in ("i.png", "j.png", *(f"frames/{number}.png" for number in range(1, 13))):
        media.picture(folder / name, 32, 32)
    return folder


@pytest.fixture
def run(root, tmp_path):
    """Convert a table's text, or a list of rows. The names need quoting in a shell."""

    def convert(content, *flags, name=None):
        source = tmp_path / (name or ("my rows; 1.csv" if isinstance(content, str) else "my rows; 1.jsonl"))
        source.write_text(content) if isinstance(content, str) else media.write_rows(source, content)
        return sources.convert(tmp_path, source, "--media-root", root, *flags)

    return convert


def prompt(row):
    return row["messages"][0]["content"]


def score(row, answer):
    return lookup("omni_auto").score([f"<answer>{answer}</answer>"], {name: [cell] for name, cell in row.items()})[0]


def posed(rows):
    return rows[0]["problem_type"], [row["solution"] for row in rows]


def asked(*answers, **columns):
    return [{"question": "What?", "answer": answer, **(columns or {"video": "v.mp4"})} for answer in answers]


PETS = "video,question,answer,{}\nv,Which?,0,cat,dog,fish\nv,Which?,2,cat,dog,fish\n"
INLINE = {"video": "v.mp4", "problem": "Which pet?\nA. cat\nB. dog\nC. fish", "solution": "B"}
LONG = {"video_id": "v", "video_path": "v.mp4", "question": "Which?", "candidates": ["cat", "dog", "fish"]}
WINDOWS = {"qid": 1, "query": "a door opens", "vid": "v", "duration": 4, "relevant_windows": [[3, 4], [0, 2]]}


@pytest.mark.parametrize(
    ("content", "kind", "solutions"),
    [
        (PETS.format("a0,a1,a2"), CHOICE, ["A", "C"]),
        (PETS.format("Option 1,Option 2,Option 3"), CHOICE, ["A", "C"]),
        ([INLINE, INLINE | {"solution": "<answer>C.</answer>"}], CHOICE, ["B", "C"]),
        ([INLINE | {"problem": "Which? (A) cat (B) dog (C) fish", "solution": "dog"}], CHOICE, ["B"]),
        ([LONG | {"correct_choice": at} for at in (1, 0)], CHOICE, ["B", "A"]),
        ([{"video": "v.mp4", "caption": "a door opens", "timestamp": [1.0, 2.5]}], SPAN, ["1.0 to 2.5"]),
        ([WINDOWS], SPAN, ["0.0 to 2.0, 3.0 to 4.0"]),
        ("video,query,start,end\nv.mp4,a door opens,1,2\n", SPAN, ["1.0 to 2.0"]),
        (asked("TRUE", "FALSE"), "judge", ["yes", "no"]),
        (asked("是", "否"), "judge", ["yes", "no"]),
        (asked(True, False), "judge", ["yes", "no"]),
        (asked("[10,10,60,60]", image="i.png"), "box", ["[10, 10, 60, 60]"]),
        (asked([[1, 1, 2, 2], [3, 3, 4.5, 5]], image="i.png"), "box", ["[[1, 1, 2, 2], [3, 3, 4.5, 5]]"]),
        ("video;question;answer\nv.mp4;How far?;3,5\nv.mp4;How far?;1.250,5\n", "numerical", ["3.5", "1250.5"]),
        (asked("1,250", "2.5", -3), "numerical", ["1250", "2.5", "-3"]),
        (asked("He opens the red door.", "No"), None, None),
        (asked("He opens the red door.", "She leaves"), "free-form", ["He opens the red door.", "She leaves"]),
        ("audio,translation\na.wav,Guten Tag\n", "translation", ["Guten Tag"]),
        ("sentence,translation,clip\nhi,Hallo,a.wav\n", None, None),
    ],
)
def test_a_task_is_inferred_only_if_it_is_the_only_one(run, content, kind, solutions):
    result = run(content)
    if kind is None:
        assert len(run_offered(result)) > 1
        return
    assert posed(result.rows) == (kind, solutions) and "missing" not in result.output
    assert json.dumps(result.rows[0], ensure_ascii=False) in result.output, "it shows one finished row"
    for row in result.rows:
        assert score(row, row["solution"]) == 1
        if kind == CHOICE:
            assert all(prompt(row).count(pet) == 1 for pet in ("cat", "dog", "fish"))
            assert sum(score(row, said) for said in ("A", "B", "C", "cat", "dog", "fish", "A B C")) == 2
        if kind == "judge":
            assert score(row, "true false") == 0


@pytest.mark.parametrize(
    ("content", "readings"),
    [
        ("video,question,answer,a0,a1,a2\nv,Which?,1,cat,dog,fish\n", [(CHOICE, ["B"]), (CHOICE, ["A"])]),
        (PETS.format("ending0,ending1,ending2"), [(CHOICE, ["A", "C"]), ("numerical", ["0", "2"])]),
        (asked(0, 2, image="i.png", picks=list("xyz")), [(CHOICE, ["A", "C"]), ("numerical", ["0", "2"])]),
        ("audio,sentence,translation\na.wav,Hallo,Hello\n", [("ASR", ["Hallo"]), ("translation", ["Hello"])]),
        ("audio,text,emotion\na.wav,Hallo,sad\n", [("ASR", ["Hallo"]), ("label", ["sad"])]),
        ("video,caption,start,end\nv.mp4,a door,1,2\n", [(SPAN, ["1.0 to 2.0"]), ("free-form", ["a door"])]),
        ([{"video": "v", "caption": "a door", "gt": [1, 2]}], [(SPAN, ["1.0 to 2.0"]), ("free-form", ["a door"])]),
        (asked("oui", "non"), [("label", ["oui", "non"]), ("free-form", ["oui", "non"])]),
        (asked("2-3"), [(SPAN, ["2.0 to 3.0"]), ("label", ["2-3"]), ("free-form", ["2-3"])]),
        (asked("1", "0"), [("numerical", ["1", "0"]), ("judge", ["yes", "no"])]),
        (asked("B", "C"), [(CHOICE, ["B", "C"]), ("label", ["B", "C"]), ("free-form", ["B", "C"])]),
        (
            asked([9, 9, 5, 5], [1, 1, 2, 2], image="i.png"),
            [("box", ["[9, 9, 14, 14]", "[1, 1, 3, 3]"]), ("box", ["[1, 1, 2, 2]"])],
        ),
    ],
)
def test_each_reading_gets_a_command_that_runs_as_printed(run, content, readings):
    instruction = 'Say "it", $(exit 1) it\'s {x} # `now`'
    written = run_offered(run(content, "--instruction", instruction))
    assert list(map(posed, written)) == readings and all(prompt(rows[0]).endswith(instruction) for rows in written)


def test_every_rows_answer_counts_and_not_only_the_first(run):
    numbers, text = run_offered(run(asked(*range(300), "more than I can count")))
    assert (len(numbers), posed(numbers)[0], len(text), posed(text)[0]) == (300, "numerical", 301, "free-form")
    rows = asked(*[1] * 300, 0, video="v.mp4", options=["x", "y"])
    assert posed(run(rows).rows)[1][-2:] == ["B", "A"]


@pytest.mark.parametrize("task", TASKS)
def test_each_task_can_be_named(run, task):
    answer = {"choice": "b", "yes-no": "Yes", "number": "3", "span": "1-2", "box": "1 1 3 3", "point": "1 1 3 3"}
    result = run(asked(answer.get(task, "a dog")), "--task", task)
    (row,) = result.rows
    assert f"({task}: " in result.output and score(row, "[2, 2]" if task == "point" else row["solution"]) == 1
    assert task in re.sub(r"[\s│]", "", invoke("convert", "--help").output)


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (asked("x"), ["--task", "choise"], "Did you mean choice?"),
        (asked("x"), ["--columns", "video=vidoe"], "Did you mean video?"),
        (asked("x"), ["--columns", "video=answer,answer=answer"], "Give it to one"),
        ("audio,sentence\na.wav,x\n", ["--task", "box"], "needs a column with the role box"),
        (asked("3", "many"), ["--task", "number"], "line 2: omni_number cannot read its solution 'many'"),
        (asked("3,5", "1.250"), [], "line 2: its answer 1.250 can be two numbers"),
        ("video,query,start,end\nv.mp4,a door,,2\n", [], "line 2: it has no start"),
        (asked("1,250"), [], "line 1: its answer 1,250 can be two numbers"),
        (asked("yes", "maybe"), ["--task", "yes-no"], "line 2: its answer 'maybe' is neither yes nor no"),
        ("audio,sentence\na.wav,...\n", [], "line 2: omni_wer cannot read its solution"),
        ('audio,sentence\na.wav,"one\na.wav,two\na.wav,three"\na.wav,four\n', [], "line 2: a quote joins it to line 4"),
        (asked("3", video="v.mp4", Answer="4"), [], "two of its columns are named 'answer'"),
        ("audio,sentence\na.wav,x\na.wav,y\n", ["--hold-out", "0.5"], "All the rows share one clip"),
        ("video,label,start,end\nframes,x,1,2\n", [], "needs their rate in a column fps"),
        ("video,label\nframes,x\nv.mp4,y\n", [], "cannot load both from one file"),
    ],
)
def test_a_refusal_names_its_cause(run, content, flags, cause):
    result = run(content, *flags)
    assert cause in result.output and all(run_offered(result))


def test_a_quoted_cell_may_still_hold_lines(run):
    assert run('audio,sentence\na.wav,"Well,\nyes, sir"\n').rows[0]["solution"] == "Well,\nyes, sir"


def test_ten_options(run):
    (row,) = run(
        f"image,question,{','.join('ABCDEFGHIJ')},answer\ni.png,?,{','.join(f'no{n}' for n in range(10))},J\n"
    ).rows
    assert row["options"][8:] == ["I. no8", "J. no9"] and (score(row, "J"), score(row, "I")) == (1, 0)


def test_an_option_that_is_a_letter_with_a_full_stop_names_one_option(run):
    (row,) = run(asked("C", image="i.png", options=["A. A.", "B. F.", "C. B.", "D. K."])).rows
    assert row["options"][1] == "B. B." and [score(row, letter) for letter in "ABCD"] == [0, 1, 0, 0]


@pytest.mark.parametrize("form", ["Which?\n{}\nAnswer A, B or C.", "Which? {}", "Which?"])
@pytest.mark.parametrize("texts", ["D A G E B", "R B C A", "f d a b", "a A x", "C 3 two", "B C A"])
def test_an_option_that_is_a_letter_moves_to_it_in_a_column_and_in_the_question(run, form, texts):
    texts, letters = texts.split(), "ABCDE"[: len(texts.split())]
    lines = [f"({letter}) {text}" for letter, text in zip(letters, texts, strict=True)]
    given = {"question": form.format(("\n" if "\n" in form else " ").join(lines))}
    given |= {} if "{}" in form else {"options": texts}
    rows = run([given | {"image": "i.png", "answer_letter": letter} for letter in letters]).rows
    for row, right in zip(rows, texts, strict=True):
        assert [score(row, text) for text in texts] == [text == right for text in texts]
        assert [score(row, letter) for letter in letters] == [letter == row["solution"] for letter in letters]
        assert read_options(None, row["messages"]).texts == read_options(row["options"]).texts
        assert ("\nAnswer A, B or C.\n" in prompt(row)) == ("Answer" in form)


def test_moving_an_option_leaves_the_rest_of_the_question_as_it_is(run):
    (row,) = run([{"video": "v.mp4", "problem": "Which is ③, or x²?\nA. B\nB. C\nC. A\n", "answer_letter": "B"}]).rows
    assert prompt(row).startswith("<video>Which is ③, or x²?\nA. A\nB. B\nC. C\n") and row["solution"] == "C"


def test_a_late_answer_that_breaks_the_samples_way_of_counting_is_named(run):
    assert "line 301: the answer '2' is not the index" in run(asked(*[0, 1] * 150, 2, options=["x", "y"])).output


def test_several_images(run, root):
    both = [str(root / "i.png"), str(root / "j.png")]
    for names, flags in (("image_1,image_2", []), ("image_1,image_2", ["--columns", "image_1=image,image_2=image"])):
        (row,) = run(f"{names},label\ni.png,j.png,same\n", *flags).rows
        assert row["images"] == both and prompt(row).startswith("<image><image>")
    written = run_offered(run('image,"a,b=c",label\ni.png,j.png,same\n'))
    assert [rows[0]["images"] for rows in written] == [both, both[:1]]


def test_a_row_with_an_empty_media_cell_is_named(run):
    text = "audio,question,answer\na.wav,How many?,2\n,How many?,3\n"
    assert "line 3: it has no audio" in run(text).output and len(run(text, "--skip-bad").rows) == 1


def test_media_are_found_by_a_bare_id(run, root, tmp_path):
    rows = asked(3, video_id="001", videoID="v")
    assert run(rows).rows[0]["videos"] == run(asked(3, video="v")).rows[0]["videos"] == [str(root / "v.mp4")]
    assert len(run_offered(run(rows, "--media-root", tmp_path))) == 2, "without the files, either id may be the one"
    for name in ("v.mp4", "v.MKV"):
        (tmp_path / name).touch()
    assert "Write its ending" in run(asked(3, video="v"), "--media-root", tmp_path).output


@pytest.mark.parametrize("header", ["audio,start_time,caption", "youtube_id,start_time,caption"])
def test_a_start_in_a_clip_that_is_cut_already(run, root, header):
    for flags in ([], ["--skip-bad"]):
        result = run(f"{header}\na,30,a dog barks\na,5,rain\n", *flags)
        (rows,) = run_offered(result)
        assert "start_time=ignore" in result.output and [row["audios"] for row in rows] == [[str(root / "a.wav")]] * 2
    assert len(offered(run(f"{header}\na,5,rain\n"))) == 2


def test_a_whole_span_in_a_clip_that_is_cut_already(run):
    ((row,),) = run_offered(run("audio,start,end,label\na.wav,30,40,dog\n"))
    assert Path(*row["audios"]).name == "a.wav"


def test_a_folder_of_frames(run, root):
    (row,) = run(asked("dog", video="frames", candidates=["cat", "dog"], start=2.0, end=3.5, fps=3)).rows
    assert row["videos"] == [[str(root / f"frames/{number}.png") for number in range(7, 12)]]
    assert row["recording"] == str(root / "frames") and prompt(row).count("<video>") == 1


def test_rows_on_one_line_are_named_by_number_and_id(run):
    rows = [{"id": f"u{at}", "audio": "a.wav", "text": "x" if at < 2 else None} for at in range(10)]
    assert "line 1: row 3, id u2: it has no text" in run(json.dumps(rows), name="rows.json").output
    assert "and 3 more: rows 8-10" in run(json.dumps(rows), "--skip-bad", name="rows.json").output
    assert "It is row 3." in run(json.dumps(rows).replace("null", "nul"), name="rows.json").output


def test_a_workbook_reads_as_its_table(run, root, tmp_path):
    book, table = openpyxl.Workbook(), PETS.format("a0,a1,a2")
    for row in [["My pets"], [], *csv.reader(io.StringIO(table))]:
        book.active.append([int(cell) if cell.isdigit() else cell for cell in row])
    book.save(path := tmp_path / "rows.xlsx")
    assert sources.convert(tmp_path, path, "--media-root", root).rows == run(table).rows
    book.create_sheet("Notes").append(["none"])
    book.save(path)
    assert "has the sheets Sheet, Notes" in sources.convert(tmp_path, path).output
    assert len(sources.convert(tmp_path, path, "--split", "Sheet").rows) == 2
    path.write_text(table)
    assert "cannot be read as a workbook" in sources.convert(tmp_path, path).output


@pytest.mark.parametrize("seed", range(3))
def test_no_clip_is_on_both_sides_of_a_held_out_split(run, tmp_path, seed):
    draw = random.Random(seed)
    clips = [[f"{draw.randrange(150)}.png" for _ in range(draw.choice([1, 1, 1, 2]))] for _ in range(200)]
    rows = [{"id": at, "images": names, "label": "x"} for at, names in enumerate(clips)]
    kept = run(rows, "--hold-out", 0.2).rows
    held = list(map(json.loads, (tmp_path / "out/rows.held_out.jsonl").read_text().splitlines()))
    assert sorted(int(row["id"]) for row in kept + held) == list(range(200)) and 35 <= len(held) <= 40
    assert {name for row in kept for name in row["images"]}.isdisjoint(name for row in held for name in row["images"])
    assert "held_out.jsonl exists" in run(rows, "--hold-out", 0.2).output
    assert run(rows, "--hold-out", 0.2, "--overwrite").rows == kept


def test_the_spans_of_one_recording_stay_together(tmp_path):
    digests = []
    for folder in (tmp_path / "here", tmp_path / "there"):
        folder.mkdir()
        names = [Path(media.wave(folder / f"{seed}.wav", 3, seed=seed)).name for seed in range(2)]
        rows = [{"audio": name, "start": at, "end": at + 1, "text": "x"} for at in range(3) for name in names]
        kept = sources.convert(folder, source := media.write_rows(folder / "in.jsonl", rows), "--hold-out", 0.3).rows
        assert len(kept) == 3 and len({row["recording"] for row in kept}) == 1
        digests.append(digest(Conversion(Request(str(source)), folder).converted()))
    assert digests[0] == digests[1]


def test_copies_of_a_file_are_one_clip(run, root, tmp_path):
    (copy := tmp_path / "copy.wav").write_bytes((root / "a.wav").read_bytes())
    assert "All the rows share one clip" in run(f"audio,text\na.wav,x\n{copy},y\n", "--hold-out", 0.5).output


def random_rows(draw):
    """Return rows in which each option and each image is unique, under names that are usual or not."""
    option = draw.choice(["a{n}", "option_{n}", "{letter}", "choice {letter}", "ending{n}", "options", "picks"])
    images = draw.sample(["image", "image_1", "image_2", "img", "mask", "image_path"], draw.randint(1, 3))
    most, late, rows = draw.randint(2, 12), draw.choice([0, 0, 3, 205]), []
    for at in range(late + 8):
        texts = [f"o{at}x{n}x" for n in range(most if at >= late else 2)]
        columns = {option.format(n=n, letter=chr(65 + n)): text for n, text in enumerate(texts)}
        row = {"id": at, "question": "Which?", "answer": draw.choice(texts) if draw.random() < 0.9 else None}
        row |= columns if "{" in option else {option: texts}
        shown = images if at >= late else images[:1]
        rows.append(row | {name: f"p{at}{name}.png" if draw.random() < 0.9 else "" for name in shown})
    return rows


@pytest.mark.parametrize("seed", range(40))
def test_nothing_of_the_source_goes_missing_unnamed(run, tmp_path, seed):
    draw = random.Random(seed)
    rows = random_rows(draw)
    for name in {cell for row in rows for cell in row.values() if str(cell).endswith(".png")}:
        (tmp_path / name).touch()
    result = run(rows, "--media-root", tmp_path, "--skip-bad")
    if result.rows is None:
        result = invoke(*draw.choice(offered(result)))
    written = {int(row["id"]): row for row in map(json.loads, (tmp_path / "out/rows.jsonl").read_text().splitlines())}
    unused = "".join(re.findall(r"no solution: (.*)\.", result.output)).split(", ")
    runs = re.findall(r"(\d+)(?:-(\d+))?", "".join(re.findall(r"more: lines (.*)", result.output)))
    further = {line for first, last in runs for line in range(int(first), int(last or first) + 1)}
    for at, row in enumerate(rows):
        if at not in written:
            assert f"line {at + 1}:" in result.output or at + 1 in further
            continue
        shown = json.dumps([prompt(written[at]), written[at].get("images")])
        for column in row.keys() - {"id", "answer", *unused}:
            assert all(item in shown for item in (row[column] if isinstance(row[column], list) else [row[column]]))


@given(data=st.data(), kind=st.sampled_from(sorted(solutions._TRUSTED)))
def test_a_solution_that_is_taken_on_trust_is_paid(data, kind):
    solution = data.draw(st.from_regex(solutions._TRUSTED[kind], fullmatch=True))
    if kind == SPAN:
        start, end = sorted(map(float, solution.split(" to ")))
        solution = f"{round(start, 3)} to {round(end + 0.01, 3)}"
    assert solutions._why_unrewarded(kind, solution) is None


@given(whole=st.integers(0, 10**9), decimals=st.integers(0, 99), mark=st.sampled_from(".,"), grouped=st.booleans())
def test_a_number_reads_alike_with_either_decimal_mark(whole, decimals, mark, grouped):
    text = f"{whole:{',' * grouped}}.{decimals}".translate(str.maketrans(".,", ",.") if mark == "," else {})
    assert cells.number(text, cells.decimal_mark([text])) == f"{whole}.{decimals}"


@given(st.text("0123456789[](){},.:-e 'to") | st.recursive(st.floats() | st.none() | st.text(), st.lists, max_leaves=8))
def test_a_cell_gives_spans_and_boxes_with_an_extent_or_a_cause(cell):
    assert not cells.parses(cells.spans, cell) or all(0 <= start < end for start, end in cells.spans(cell))
    assert not cells.parses(cells.boxes, cell) or all(box[0] < box[2] and box[1] < box[3] for box in cells.boxes(cell))
