"""The same few clips as each kind of source that the importer reads. Each builder returns `convert`'s arguments."""

import io
import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import media

WORDS = ["a bad cab", "dab", "007", "NA"]


def sounds(folder):
    return [media.wave(folder / f"{seed}.wav", 0.5, seed=seed) for seed in range(len(WORDS))]


def embedded(paths):
    return [{"bytes": Path(path).read_bytes(), "path": Path(path).name} for path in paths]


def with_features(columns, **features):
    """Return a table as `datasets` writes one. The library itself would need torchcodec to encode audio."""
    import datasets

    known = datasets.Features.from_arrow_schema(pa.table(columns).schema)
    return pa.table(columns, schema=datasets.Features(known | features).arrow_schema)


def speech_table(folder):
    import datasets

    columns = {"utt_id": list(range(4)), "speech": embedded(sounds(folder)), "sentence": WORDS, "accent": list("nnss")}
    return with_features(columns, speech=datasets.Audio())


def parquet(folder):
    pq.write_table(speech_table(folder), folder / "speech.parquet")
    return [folder / "speech.parquet"]


def hub_layout(folder):
    import datasets

    pictures = embedded(media.picture(folder / f"{seed}.png", 64, 64, seed) for seed in range(4))
    features = {"img": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])}
    (folder / "set" / "data").mkdir(parents=True)
    for split, rows in (("train", 4), ("test", 1)):
        table = with_features({"img": pictures, "label": [1, 0, 0, 1]}, **features)[:rows]
        pq.write_table(table, folder / "set" / "data" / f"{split}-00000-of-00001.parquet")
    return [folder / "set", "--split", "train"]


def saved_to_disk(folder):
    import datasets

    clips = embedded(media.clip(folder / f"{seed}.mp4", seed=seed) for seed in range(4))
    columns = {"clip": clips, "question": ["Which?"] * 4, "choices": [["red", "blue"]] * 4, "answer": [0, 1, 1, 0]}
    rows = datasets.Dataset(with_features(columns, clip=datasets.Video(decode=False)))
    datasets.DatasetDict(train=rows).save_to_disk(folder / "saved")
    return [folder / "saved"]


def table(folder, name="rows.csv", separator=",", header=("audio", "sentence")):
    lines = [header, *zip([Path(path).name for path in sounds(folder)], WORDS, strict=True)]
    (folder / name).write_text("".join(separator.join(line) + "\n" for line in lines))
    return [folder / name]


def tsv(folder):
    return [*table(folder, "rows.tsv", "\t", ("Clip", "Words")), "--columns", "clip=audio,words=transcript"]


def with_metadata(folder):
    table(folder, "metadata.csv", header=("file_name", "transcription"))
    return [folder]


def labelled(folder):
    for path, label in zip(sounds(folder), ["no", "no", "yes", "yes"], strict=True):
        (folder / "set" / label).mkdir(parents=True, exist_ok=True)
        shutil.move(path, folder / "set" / label)
    (folder / "set" / "no" / "._0.wav").touch()
    return [folder / "set"]


def shards(folder):
    for number, (path, words) in enumerate(zip(sounds(folder), WORDS, strict=True)):
        parts = {"wav": Path(path).read_bytes(), "txt": words.encode(), "json": b'{"speaker": "p1"}'}
        with tarfile.open(folder / f"shard-{number // 2}.tar", "a") as shard:
            for ending, content in parts.items():
                member = tarfile.TarInfo(f"utt{number}.{ending}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
    return [folder / "shard-*.tar"]


def nemo(folder):
    media.wave(folder / "long.wav", 4)
    rows = [
        {"audio_filepath": "long.wav", "offset": at, "duration": 0.5, "text": text} for at, text in enumerate(WORDS)
    ]
    return [media.write_rows(folder / "manifest.json", rows)]


def kaldi(folder):
    (folder / "wav.scp").write_text(f"rec {media.wave(folder / 'long.wav', 4)}\n")
    (folder / "segments").write_text("".join(f"u{at} rec {at} {at + 0.5}\n" for at in (3, 2, 1, 0)))
    (folder / "text").write_text("".join(f"u{at} {text}\n" for at, text in enumerate(WORDS)))
    return [folder]


BUILDERS = (parquet, hub_layout, saved_to_disk, table, tsv, with_metadata, labelled, shards, nemo, kaldi)


def convert(folder, *arguments):
    """Return the command's result, with the written rows as `.rows`."""
    from tests.unit.test_cli import invoke

    output = folder / "out" / "rows.jsonl"
    output.unlink(missing_ok=True)
    result = invoke("convert", *arguments, "-o", output)
    assert result.exception is None or isinstance(result.exception, SystemExit), repr(result.exception)
    result.rows = list(map(json.loads, output.read_bytes().splitlines())) if output.exists() else None
    return result


def offered(result):
    """Return the arguments of each command that a refusal prints, as a real shell splits them."""
    lines = [line for line in result.output.splitlines() if line.startswith("  omni-grpo convert ")]
    echoed = (subprocess.check_output(["sh", "-c", f"printf '%s\\0' {line}"], text=True) for line in lines)
    return [words.split("\0")[1:-1] for words in echoed]


def run_offered(result):
    """Run each command that a refusal prints, and return the rows that each wrote."""
    from tests.unit.test_cli import invoke

    assert result.exit_code == 1 and result.rows is None, result.output
    written = []
    for arguments in offered(result):
        ran, output = invoke(*arguments), Path(arguments[arguments.index("-o") + 1])
        assert ran.exit_code == 0, (arguments, ran.output)
        written.append(list(map(json.loads, output.read_bytes().splitlines())))
        output.unlink()
    return written
