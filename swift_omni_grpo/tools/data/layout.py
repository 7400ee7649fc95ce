"""Decides how a source's rows are to be read, or refuses with a command for each reading."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from swift_omni_grpo.errors import ConfigError, DataError
from swift_omni_grpo.tools.data.cells import fits
from swift_omni_grpo.tools.data.files import MediaFiles
from swift_omni_grpo.tools.data.formats import FORMATS, Format
from swift_omni_grpo.tools.data.names import CONVERSATIONS, MEDIA, ROLES, SEVERAL, one_of, plain
from swift_omni_grpo.tools.data.paying import require_paid
from swift_omni_grpo.tools.data.reader import Problem, Row, Source, listing
from swift_omni_grpo.tools.data.readings import MOST_LABELS, Reading, Survey
from swift_omni_grpo.tools.data.request import Request
from swift_omni_grpo.tools.data.roles import Roles, Values
from swift_omni_grpo.tools.data.task import TASKS, Task, answer_in
from swift_omni_grpo.tools.data.usual import Usual

_SAMPLE = 200
_SWIFT_READS = {*ROLES["question"][:5], "input"}


class Layout:
    """How a source's rows are read: as a published format, or else as a task with a role for each column."""

    def __init__(self, source: Source, request: Request) -> None:
        self._source, self._request = source, request
        self._given = {plain(column): plain(role) for column, role in request.columns.items()}
        first = list(itertools.islice(source.rows(), _SAMPLE))
        if not (rows := [row for row in first if isinstance(row, Row)]):
            problems = listing([row for row in first if isinstance(row, Problem)])
            raise DataError(f"{source.name} holds no rows" + (f" that can be read:\n{problems}" if first else "."))
        self.present = list(dict.fromkeys(name for row in rows for name in row.values))
        self.shares_lines = len({row.line for row in rows}) < len(rows)
        self._task, sample = one_of(TASKS, request.task, "task"), [_plain(row.values) for row in rows]
        self.format = self._format(sample)
        self.roles = Roles(sample, self._given, {plain(column): kind for column, kind in source.kinds.items()})
        self._names = set(self._renamed(self.roles.present))
        self.has_messages = not self.format and not self._names.isdisjoint(CONVERSATIONS)  # the rows are conversations
        self._usual: Usual | None = None

    def _format(self, sample: list[Values]) -> type[Format] | None:
        fitting = ([kind for kind in FORMATS.values() if kind.fits(self._renamed(values))] for values in sample)
        name = one_of(FORMATS, self._request.format, "format")
        found = FORMATS[name] if name else next((kinds[0] for kinds in fitting if len(kinds) == 1), None)
        if not (found and self._task) or TASKS[self._task].problem_type == found.problem_kind:
            return found
        if name:
            raise ConfigError(f"{found.title} is no {self._task} task. Leave out --task or --format.")
        return None

    def _renamed(self, values: Values) -> Values:
        """Return a row under the names that the user gave. A column whose name went to another steps aside."""
        given, taken = self._given, set(self._given.values()) - self._given.keys()
        return {given.get(name, name): value for name, value in values.items() if name not in taken}

    @property
    def is_for_swift(self) -> bool:
        """Whether ms-swift's own loader is the one to make prompts of these rows."""
        if self.format or self._task:
            return self.has_messages
        is_ready = bool({"solution", "response"} & self._names) and not self.loses_parts
        return self.has_messages or is_ready or not self.roles.has_target

    @property
    def loses_parts(self) -> bool:
        """Whether ms-swift's loader would find no question in these rows, or miss their media."""
        media = {kind: self.roles.columns.get(kind, []) for kind in (*MEDIA, "file")}
        names = {kind: [self._given.get(column, column) for column in columns] for kind, columns in media.items()}
        foreign = any(found not in ([], [kind], [f"{kind}s"]) for kind, found in names.items()) or media["file"]
        return bool(foreign) or not self._names & {*_SWIFT_READS, *CONVERSATIONS}

    @property
    def title(self) -> str:
        """The format's name, or the source's with the role of each column."""
        if self.format:
            return self.format.title
        spelt = {plain(column): column for column in self.present}
        found = {column: role for role, columns in self.roles.columns.items() for column in columns}
        used = self._usual.used if self._usual else found
        roles = ", ".join(f"{spelt.get(column, column)} as {role}" for column, role in used.items())
        task = f"{self._usual.name}: " if self._usual and self._usual.name else ""
        return f"{self._source.name} ({task}{roles})"

    def uses(self, column: str) -> bool:
        """Return whether a column goes into the prompt or the solution."""
        if self.format:
            return any(name in self.format.model_fields for name in self._renamed({column: None}))
        return self._usual is not None and column in self._usual.used

    def settle(self, files: MediaFiles, flags: Sequence[str]) -> None:
        """Choose the one reading, before the first `task`. Otherwise raise DataError, whose commands end in `flags`."""
        if self.format or self._usual:
            return
        for role, columns in self.roles.columns.items():
            if len(columns) > 1 and role not in SEVERAL:
                raise ConfigError(f"--columns gives the role {role} to {' and '.join(columns)}. Give it to one.")
        readings = Survey(self._rows, files).readings(self.roles, self._task)
        candidates = [(reading, Usual(self.roles.giving(reading.columns), reading.task)) for reading in readings]
        possible = [(reading, usual) for reading, usual in candidates if not usual.lacks]
        if not self._request.instruction and any(usual.lacks_question for _, usual in possible):
            raise DataError(
                f"{self._source.name} has answers, but no question. Give one with --instruction, or say what the "
                "answers are, as in --task transcription."
            )
        if len(possible) != 1 or possible[0][0].doubt:
            lacks = next((f"The task {usual.name} needs {usual.lacks}." for _, usual in candidates if usual.lacks), "")
            raise DataError(self._choose(possible, flags) or self._no_task(lacks))
        ((_, usual),) = possible
        usual.labels = self._labels(usual) if usual.name == "label" else ()
        self._usual, self.roles = usual, usual.roles

    def _choose(self, possible: list[tuple[Reading, Usual]], flags: Sequence[str]) -> str:
        """Return the refusal that offers each reading under which some rows convert."""
        offers, doubts = [], []
        for reading, usual in possible:
            good, faulty = self._trial(usual)
            request = replace(self._request, task=reading.task).giving(reading.columns)
            skips = ["--skip-bad"] * (faulty > 0 and "--skip-bad" not in flags)
            if good:
                offers.append(request.command([*flags, *skips]) + f"  # leaves out {faulty} rows" * (faulty > 0))
                doubts.append(reading.doubt)
        cause = "can be read in several ways" if len(offers) > 1 else "does not settle how it is to be read"
        reasons = " ".join([f"{self._source.name} {cause}.", *filter(None, dict.fromkeys(doubts))])
        return "\n  ".join([f"{reasons} Run the command that you mean:", *offers]) if offers else ""

    def _no_task(self, lacks: str) -> str:
        needs = "\n".join(f"  {name}: {', '.join(kind.required())}" for name, kind in FORMATS.items())
        return (
            f"{self._source.name}: the columns ({', '.join(self.present[:40])}) pose no task. "
            f"{lacks or 'That takes media with a transcript, a label or a caption, or a question with an answer.'} "
            f"Say which is which, as in --columns clip=audio,words=transcript, and give a --task: {', '.join(TASKS)}. "
            f"A published format needs these:\n{needs}"
        )

    def _trial(self, usual: Usual) -> tuple[int, int]:
        """Count the rows that pose the task, and those that do not."""
        good = faulty = 0
        for row in self._source.rows():
            try:
                if isinstance(row, Problem):
                    raise ValueError(row.cause)
                task = usual.task(named(row.values))
                require_paid(task.problem_type, task.solution)
                good += 1
            except ValueError:
                faulty += 1
        return good, faulty

    def task(self, values: Values) -> Task:
        """Return what a row asks. Raise ValueError for a faulty row."""
        if self.format:
            return self.format.model_validate(self._renamed(values)).task()
        assert self._usual, "settle() comes first"
        task = self._usual.task(values)
        self.roles = self._usual.roles
        return task

    def _rows(self) -> Iterator[Values]:
        return (_plain(row.values) for row in self._source.rows() if isinstance(row, Row))

    def _labels(self, usual: Usual) -> list[str]:
        """Return the labels for the prompt to list, or none if there are too many."""
        column = usual.roles.column(usual.target)
        labels = next((names for name, names in self._source.classes.items() if plain(name) == column), None)
        if labels is None:
            found: set[str] = set()
            for values in self._rows():
                if (label := usual.roles.get(values, usual.target)) is not None and fits(answer_in, str(label)):
                    found.add(answer_in(str(label)))
                if len(found) > MOST_LABELS:
                    break
            labels = sorted(found)
        return labels if len(labels) <= MOST_LABELS else []


def _plain(values: Values) -> Values:
    return dict(zip(map(plain, values), values.values(), strict=True))


def named(values: Values) -> Values:
    """Return a row by the plain names of its columns. Raise ValueError if that would lose one."""
    if len(found := _plain(values)) < len(values):
        twice = next(name for name in found if list(map(plain, values)).count(name) > 1)
        raise ValueError(f"two of its columns are named {twice!r}, but for case or spacing. Rename one")
    return found
