import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.reader import read_rows

ROWS = [{"q": "什么\u2028声音?", "n": [1, 2]}, {"q": "] }, {", "n": []}]
FIRST, SECOND = (json.dumps(row, ensure_ascii=False) for row in ROWS)


@pytest.mark.parametrize("name", ["rows.json", "rows.jsonl"])
@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (f"{FIRST}\n{SECOND}", [1, 2]),
        (f"\ufeff{FIRST}\r\n\r\n \t\r\n{SECOND}\r\n\r\n", [1, 4]),
        (f"\ufeff{FIRST}\n\ufeff{SECOND}\n", [1, 2]),
        (f"[{FIRST},{SECOND}]", [1, 1]),
        (f"\ufeff\r\n[\r\n{FIRST},\r\n\r\n{SECOND},\r\n]\r\n", [3, 5]),
        (json.dumps(ROWS, indent=2), [2, 9]),
    ],
)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, name, text, lines):
    (tmp_path / name).write_bytes(text.encode())
    rows = read_rows(tmp_path / name)
    assert [row.values for row in rows] == ROWS
    assert [row.line for row in rows] == lines


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no rows"),
        (b"[ ]\n", "holds no rows"),
        (b'{"a": 1}\n{"a": 2\n{"a": 3}\n', "line 2: this row is not valid JSON"),
        (b'[\n{"a": 1,\n "b": oops}]', "line 2: .* at line 3, column 7"),
        (b'[{"a": 1},\n{"a": 2}', "line 2: the file ends before its closing"),
        (b'[{"a": 1}\n{"a": 2}]', "line 2: a comma is missing"),
        (b'{"a": 1}\n"text"\n', "line 2: expected a row"),
        (b"path,answer\na.wav,1\n", "line 1: .*'path,answer'.*JSON or JSON Lines"),
        (b'{"a": 1}\n{"a": "caf\xe9"}\n', "line 2: the text is not UTF-8"),
        ('{"a": 1}'.encode("utf-16"), "line 1: the text is not UTF-8"),
        pytest.param(b'{"a": ' + b"[" * 100_000, "line 1: this row cannot be read", id="nested"),
    ],
)
def test_a_broken_file_is_refused_with_the_line_and_the_cause(tmp_path, content, message):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(DataError, match=f"rows.jsonl.*{message}"):
        read_rows(tmp_path / "rows.jsonl")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DataError, match=r"absent\.json cannot be read: No such file"):
        read_rows(tmp_path / "absent.json")


@settings(derandomize=True, deadline=None, max_examples=50)
@given(rows=st.lists(st.dictionaries(st.text(), st.text() | st.integers()), min_size=1), cut=st.integers(min_value=0))
def test_an_array_is_read_whole_and_never_in_part(tmp_path_factory, rows, cut):
    path, text = tmp_path_factory.getbasetemp() / "array.json", json.dumps(rows, ensure_ascii=False, indent=1)
    path.write_text(text, encoding="utf-8")
    assert [row.values for row in read_rows(path)] == rows
    path.write_text(text[: cut % len(text)], encoding="utf-8")
    with pytest.raises(DataError):
        read_rows(path)
