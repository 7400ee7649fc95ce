"""Runs `omni-grpo convert`: writes a conversion's rows, and tells the user what became of the source."""

import json
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import typer

from swift_omni_grpo.errors import ConfigError, DataError
from swift_omni_grpo.tools.data.convert import Conversion, Request, source_files
from swift_omni_grpo.tools.data.holdout import write_split
from swift_omni_grpo.tools.data.names import require_known
from swift_omni_grpo.tools.data.reader import Problem, Tally, Values
from swift_omni_grpo.tools.data.writing import media_folder, require_loadable, write_rows
from swift_omni_grpo.utils.files import require_free


class Export:
    """Writes the files of one `convert` command."""

    def __init__(self, request: Request, output: Path, share: float | None, *, skip_bad: bool, overwrite: bool) -> None:
        """Check that the outputs can be written, and open the source. `share` is the part of the rows to hold out."""
        if share is not None and not 0 < share < 1:
            raise ConfigError(f"--hold-out is {share:g}. Give a share between 0 and 1, such as 0.1.")
        self._request, self._output, self._share, self._skip_bad = request, output, share, skip_bad
        self._held_out = output.with_name(f"{output.stem}.held_out{output.suffix}")
        for path in [output, self._held_out] if share else [output]:
            require_free(path, source_files(request), overwrite=overwrite)
        require_loadable(output)
        self._flags = ["-o", str(output), *["--hold-out", str(share)] * bool(share)]
        self._flags += ["--overwrite"] * overwrite + ["--skip-bad"] * skip_bad
        self._conversion = Conversion(request, media_folder(output))
        self._left_out, self._written = Tally(), 0
        self._further: dict[int, int] = {}  # the first of each run of rows that the tally does not list, by its last
        self._example: Values = {}

    def run(self) -> None:
        """Write the rows and the report, or else nothing."""
        layout, folder = self._conversion.layout, media_folder(self._output)
        require_known(self._request.columns, layout.present, layout.format.model_fields if layout.format else ())
        if layout.has_messages:
            raise DataError(f"{self._request.source} holds ms-swift rows already. Give it to --dataset as it is.")
        is_new, held = not folder.exists(), 0
        try:
            if self._share:
                held = write_split(self._rows(), self._share, self._output, self._held_out)
            else:
                write_rows(self._output, self._rows())
        except BaseException:
            if is_new:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        self._report(held)

    def _rows(self) -> Iterator[Values]:
        conversion = self._conversion
        video_types: set[type] = set()  # str for a file, and list for frames
        for number, row in enumerate(conversion.converted(self._flags, strict=self._skip_bad), 1):
            if isinstance(row, Problem):
                self._left_out.add(row)
                if self._left_out.count > len(self._left_out.first):
                    place = number if conversion.layout.shares_lines else row.line
                    self._further[place] = self._further.pop(place - 1, place)
            else:
                self._written, self._example = self._written + 1, self._example or row.values
                video_types.update(map(type, row.values.get("videos", ())))
                yield row.values
        if not self._written or (self._left_out.count and not self._skip_bad):
            raise DataError(self._refusal())
        if len(video_types) > 1:
            raise DataError(
                f"Some videos in {self._request.source} are folders of frames, and others are files or missing. "
                "ms-swift cannot load both from one file. Convert them apart, or leave out the missing with --skip-bad."
            )

    def _refusal(self) -> str:
        conversion, count = self._conversion, self._left_out.count
        if conversion.has_span_errors and (ignored := conversion.layout.roles.ignoring_cuts()):
            command = self._request.giving(ignored).command(self._flags)
            remedy = f"If the files are cut already, take them whole:\n  {command}"
        elif self._written > conversion.missing.count:
            remedy = f"Fix them, or leave them out:\n  {self._request.command([*self._flags, '--skip-bad'])}"
        elif self._written:
            remedy = "Fix them. The media of all the other rows are missing, so check --media-root too."
        else:
            remedy = "Check --task, --columns and --media-root."
        return (
            f"{count} of the {self._written + count} rows in {self._request.source} cannot be converted from "
            f"{conversion.layout.title}:\n{self._left_out}\nNothing was written. {remedy}"
        )

    def _report(self, held: int) -> None:
        conversion, output = self._conversion, self._output
        typer.echo(f"Wrote {self._written - held} rows from {conversion.layout.title} to {output}. Train on them with:")
        typer.echo(f"  --dataset {shlex.quote(str(output))} --reward_funcs {conversion.rewards}")
        for variable in conversion.variables:
            typer.echo(f"  and {variable} in the environment")
        if held:
            typer.echo(f"Held out {held} rows, which share no clip with those, in {self._held_out}.")
        if conversion.files.written:
            typer.echo(f"Their embedded media and cut audio are in {media_folder(output)}.")
        example = json.dumps(self._example, ensure_ascii=False, default=str)
        example = example.encode(encoding := sys.stdout.encoding or "utf-8", "backslashreplace").decode(encoding)
        typer.echo(f"One finished row:\n  {example}")
        if unused := [column for column, name in conversion.kept_as.items() if name]:
            typer.echo(f"Columns that are in no prompt and no solution: {', '.join(unused)}.")
        if self._left_out.count:
            runs = ", ".join(f"{first}-{last}" if first < last else str(first) for last, first in self._further.items())
            further = f": {'rows' if conversion.layout.shares_lines else 'lines'} {runs}" if runs else ""
            typer.echo(f"Left out {self._left_out.count} rows:\n{self._left_out}{further}", err=True)
        for warning in conversion.warnings():
            typer.echo(f"Warning: {warning}", err=True)
