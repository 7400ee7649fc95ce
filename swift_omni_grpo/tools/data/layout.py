"""Decides how a source's rows are to be read, or refuses with a command for each reading."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from swift_omni_grpo.errors import ConfigError, DataError
from swift_omni_grpo.tools.data.builder import TaskBuilder
from swift_omni_grpo.tools.data.cells import parses
from swift_omni_grpo.tools.data.files import MediaFiles
from swift_omni_grpo.tools.data.formats import FORMATS, Format
from swift_omni_grpo.tools.data.names import CONVERSATIONS, MEDIA_ROLES, ROLES, one_of, snake_case
from swift_omni_grpo.tools.data.reader import Problem, Row, Source, Values, listing
from swift_omni_grpo.tools.data.readings import MOST_LABELS, Reading, TaskInference
from swift_omni_grpo.tools.data.request import Request
from swift_omni_grpo.tools.data.roles import Roles, hinted_kinds
from swift_omni_grpo.tools.data.solutions import require_rewarded
from swift_omni_grpo.tools.data.task import TASKS, Task

_SAMPLE = 200  # rows
_SWIFT_QUESTIONS = {*ROLES["question"][:5], "input", *CONVERSATIONS}  # the columns from which ms-swift makes a prompt
_NEED_QUESTION = (None, "choice", "yes-no", "number", "free-text")


class Layout:
    """How a source's rows are read: as a published format, or else as a task with a role for each column."""

    def __init__(self, source: Source, request: Request) -> None:
        self._source, self._request = source, request
        self._given = given = {snake_case(column): snake_case(role) for column, role in request.columns.items()}
        first = list(itertools.islice(source.rows(), _SAMPLE))
        if not (rows := [row for row in first if isinstance(row, Row)]):
            problems = listing([row for row in first if isinstance(row, Problem)])
            raise DataError(f"{source.name} holds no rows" + (f" that can be read:\n{problems}" if first else "."))
        self.present = {snake_case(name): name for row in rows for name in row.values}  # each column's own spelling
        self.shares_lines = len({row.line for row in rows}) < len(rows)
        self._task, sample = one_of(TASKS, request.task, "task"), [in_snake_case(row.values) for row in rows]
        self.format = self._format(sample)
        self.roles = roles = Roles(sample, given, in_snake_case(source.kinds))
        self._builder: TaskBuilder | None = None

        names = self._renamed(roles.present).keys()
        self.has_messages = not self.format and not names.isdisjoint(CONVERSATIONS)
        # Whether ms-swift's loader would miss the media of these rows, or find no question in them.
        foreign = [name for name, role in roles.media.items() if given.get(name, name) not in (role, f"{role}s")]
        is_split = len(set(roles.media.values())) < len(roles.media)
        self.loses_parts = bool(foreign) or is_split or "file" in roles or names.isdisjoint(_SWIFT_QUESTIONS)
        has_subject = roles.media or "question" in roles or any(map(hinted_kinds, roles.ids))
        has_task = has_subject and any(roles.first_of(task.roles) for task in TASKS.values())
        is_ready = not (self.loses_parts or names.isdisjoint({"solution", "response"}))
        # Whether ms-swift's own loader is the one to make prompts of these rows.
        self.is_for_swift = self.has_messages or (not (self.format or self._task) and (is_ready or not has_task))

    def _format(self, sample: list[Values]) -> type[Format] | None:
        """Return the published format that the user named, or else the only one that a row fits."""
        fitting = ([kind for kind in FORMATS.values() if kind.fits(self._renamed(values))] for values in sample)
        name = one_of(FORMATS, self._request.format, "format")
        found = FORMATS[name] if name else next((kinds[0] for kinds in fitting if len(kinds) == 1), None)
        if not (found and self._task) or TASKS[self._task].problem_type == found.usual_type:
            return found
        if name:
            raise ConfigError(f"{found.title} is no {self._task} task. Leave out --task or --format.")
        return None

    def _renamed(self, values: Values) -> Values:
        """Return a row under the names that the user gave. A column whose name went to another steps aside."""
        given, taken = self._given, set(self._given.values()) - self._given.keys()
        return {given.get(name, name): value for name, value in values.items() if name not in taken}

    @property
    def title(self) -> str:
        """The format's name, or the source's with the role of each column."""
        found = {column: role for role, columns in self.roles.columns.items() for column in columns}
        task, used = (self._builder.name, self._builder.used) if self._builder else (None, found)
        roles = ", ".join(f"{self.present.get(column, column)} as {role}" for column, role in used.items())
        return self.format.title if self.format else f"{self._source.name} ({f'{task}: ' if task else ''}{roles})"

    def uses(self, column: str) -> bool:
        """Return whether a column goes into the prompt or the solution."""
        if self.format:
            return any(name in self.format.model_fields for name in self._renamed({column: None}))
        return self._builder is not None and column in self._builder.used

    def infer_task(self, files: MediaFiles, flags: Sequence[str]) -> None:
        """Choose the one reading, before the first `task`. Otherwise raise DataError, whose commands end in `flags`."""
        if self.format or self._builder:
            return
        for role, columns in self.roles.columns.items():
            if len(columns) > 1 and role not in (*MEDIA_ROLES, "options"):
                raise ConfigError(f"--columns gives the role {role} to {' and '.join(columns)}. Give it to one.")
        inference = TaskInference(self._rows, files)
        readings = inference.readings(self.roles, self._task)
        builders = [TaskBuilder(self.roles.giving(reading.columns), reading.task) for reading in readings]
        possible = [(reading, one) for reading, one in zip(readings, builders, strict=True) if not one.missing_role()]
        unasked = [one.name for _, one in possible if not (one.question or "options" in one.roles)]
        if not self._request.instruction and any(name in _NEED_QUESTION for name in unasked):
            raise DataError(
                f"{self._source.name} has answers, but no question. Give one with --instruction, or say what the "
                "answers are, as in --task transcription."
            )
        if len(possible) != 1 or possible[0][0].doubt:
            raise DataError(self._offers(possible, flags) or self._no_task(builders))
        ((_, builder),) = possible
        if builder.name == "label":
            declared = in_snake_case(self._source.classes).get(builder.roles.column(builder.target))
            labels = declared or inference.labels(builder.roles, builder.target)
            builder.labels = labels if len(labels) <= MOST_LABELS else []
        self._builder, self.roles = builder, builder.roles

    def _offers(self, possible: list[tuple[Reading, TaskBuilder]], flags: Sequence[str]) -> str:
        """Return the refusal that offers each reading under which some rows convert, or "" if there is none."""
        offers, doubts = [], []
        for reading, builder in possible:
            rows = Counter(isinstance(row, Row) and parses(_require_task, builder, row) for row in self._source.rows())
            request, faulty = replace(self._request, task=reading.task).giving(reading.columns), rows[False]
            skips = ["--skip-bad"] * (faulty > 0 and "--skip-bad" not in flags)
            if rows[True]:
                offers.append(request.command([*flags, *skips]) + f"  # leaves out {faulty} rows" * (faulty > 0))
                doubts.append(reading.doubt)
        cause = "can be read in several ways" if len(offers) > 1 else "does not settle how it is to be read"
        reasons = " ".join([f"{self._source.name} {cause}.", *filter(None, dict.fromkeys(doubts))])
        return "\n  ".join([f"{reasons} Run the command that you mean:", *offers]) if offers else ""

    def _no_task(self, builders: list[TaskBuilder]) -> str:
        """Return the refusal for rows that pose no task."""
        needs = (
            f"The task {one.name} needs a column with the role {one.missing_role()}."
            for one in builders
            if one.missing_role()
        )
        formats = "\n".join(f"  {name}: {', '.join(kind.required())}" for name, kind in FORMATS.items())
        return (
            f"{self._source.name}: the columns ({', '.join(list(self.present.values())[:40])}) pose no task. "
            f"{next(needs, 'That takes media with a transcript, a label or a caption, or a question with an answer.')} "
            f"Say which is which, as in --columns clip=audio,words=transcript, and give a --task: {', '.join(TASKS)}. "
            f"A published format needs these:\n{formats}"
        )

    def task(self, values: Values) -> Task:
        """Return what a row asks. Raise ValueError for a faulty row."""
        if self.format:
            return self.format.task_of(self._renamed(values))
        assert self._builder, "infer_task() comes first"
        task = self._builder.task(values)
        self.roles = self._builder.roles  # a later row may have brought a new column
        return task

    def _rows(self) -> Iterator[Values]:
        return (in_snake_case(row.values) for row in self._source.rows() if isinstance(row, Row))


def _require_task(builder: TaskBuilder, row: Row) -> None:
    task = builder.task(distinctly_named(row.values))
    require_rewarded(task.problem_type, task.solution)


def in_snake_case(values: Values) -> Values:
    """Return a row with its columns' names in snake case."""
    return {snake_case(name): value for name, value in values.items()}


def distinctly_named(values: Values) -> Values:
    """Return `in_snake_case(values)`. Raise ValueError if that would lose a column."""
    if len(found := in_snake_case(values)) < len(values):
        ((twice, _),) = Counter(map(snake_case, values)).most_common(1)
        raise ValueError(f"two of its columns are named {twice!r}, but for case or spacing. Rename one")
    return found
