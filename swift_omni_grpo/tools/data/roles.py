"""Tells which of a source's columns has which role."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from string import ascii_lowercase
from typing import Any

from swift_omni_grpo.tools.data import cells
from swift_omni_grpo.tools.data.names import KINDS, MEDIA, ROLE_OF, ROLES
from swift_omni_grpo.tools.data.task import TASKS

Values = dict[str, Any]  # a row, by the plain names of its columns
_OPTION_STEMS = ("option", "options", "choice", "choices", "opt", "candidate", "a", "")
_NUMBERED = re.compile(r"(.*?)_?(\d+|[a-z])")
_NAMES_A_FILE = re.compile(
    r"(.*_)?(id|name|key|clip|file|path|stem|fname|filename)|.*(vid|ytid|videoid|audioid|imageid)"
)
_HINTS = {"video": "vid|video", "audio": "audio|wav|sound", "image": "image|img"}


class Roles:
    """The columns of each role. Those that the user has `given` come before those with a usual name."""

    def __init__(self, sample: Sequence[Values], given: Mapping[str, str], declared: Mapping[str, str]) -> None:
        """Assign the roles. `declared` holds the kind of each column that the source itself marks as media."""
        self.sample, self.given, self.declared = sample, given, declared
        self.present = dict.fromkeys(name for values in sample for name in values)
        self.columns: dict[str, list[str]] = {}
        for column, name in given.items():
            if column in self.present and name in ROLE_OF:
                self.columns.setdefault(ROLE_OF[name], []).append(column)
        self.chosen = set(self.columns)
        free = [column for column in self.present if column not in given]
        for role, names in ROLES.items():
            found = [name for name in names if name in free][:1]
            if role in MEDIA:
                numbered = (name for name in free if re.fullmatch(rf"({'|'.join(names)})_?\d+", name))
                found += sorted(numbered, key=natural)
                found = found or [name for name in free if declared.get(name) == role][:1]
            if found and role not in self.columns and self._holds(role, found[0]):
                self.columns[role] = found
        self.series = _series({given.get(column, column): column for column in self.present})
        if "options" not in self and "question" in self:
            stem = next((stem for stem in _OPTION_STEMS if stem in self.series), None)
            self.columns |= {} if stem is None else {"options": self.series[stem]}

    def _holds(self, role: str, column: str) -> bool:
        """Return whether the cells suit a role whose usual names have other meanings too."""
        if role == "file":
            return not self.kinds and bool(self.kind_in(column))
        if role == "span":
            return any(cells.fits(cells.spans, values.get(column)) for values in self.sample)
        return role != "recording"

    def __contains__(self, role: str) -> bool:
        return role in self.columns

    def giving(self, more: Mapping[str, str]) -> "Roles":
        """Return the roles that follow if the user gives these as well."""
        return Roles(self.sample, {**self.given, **more}, self.declared)

    def adding(self, values: Values) -> "Roles":
        """Return the roles with those of a later row's new columns. No column loses the role that it has."""
        roles = Roles([*self.sample, values], self.given, self.declared)
        for role, columns in self.columns.items():
            if not set(columns) <= set(roles.columns.get(role, ())):
                roles.columns[role] = columns
        return roles

    def column(self, role: str) -> str:
        """Return the first column of a role, or an empty string."""
        return self.columns[role][0] if role in self.columns else ""

    def get(self, values: Values, role: str) -> Any:
        """Return a row's cell for a role, or None."""
        return cell(values, self.columns[role][0]) if role in self.columns else None

    def first_of(self, roles: Iterable[str]) -> str:
        """Return the first of these roles that the user gave, else the first that has a column."""
        return min(filter(self.__contains__, roles), key=lambda role: role not in self.chosen, default="")

    def kind_in(self, column: str) -> str | None:
        """Return the kind of the files that a column holds, if the source or their endings tell it."""
        kinds = (kind_of(values.get(column)) for values in self.sample)
        return self.declared.get(column) or next(filter(None, kinds), None)

    @property
    def kinds(self) -> list[str]:
        """The kinds of media that the rows have."""
        kinds = [kind for kind in MEDIA if kind in self]
        return kinds + [kind for column in self.columns.get("file", ()) if (kind := self.kind_in(column))]

    @property
    def has_media(self) -> bool:
        """Whether a column is known to hold media."""
        return bool(self.columns.keys() & {*MEDIA, "file"})

    @property
    def has_target(self) -> bool:
        """Whether the rows have something to train towards, and something to ask about."""
        has_subject = self.has_media or "question" in self or any(map(hinted_kinds, self.ids))
        return has_subject and any(self.first_of(task.roles) for task in TASKS.values())

    @property
    def spare(self) -> list[str]:
        """The columns that have no role."""
        taken = {*self.given, *itertools.chain.from_iterable(self.columns.values())}
        return [column for column in self.present if column not in taken]

    @property
    def ids(self) -> list[str]:
        """The columns that may name a file without its ending."""
        return [name for name in self.present if name not in self.given and _NAMES_A_FILE.fullmatch(name)]


def cell(values: Values, column: str) -> Any:
    """Return a cell, or None for the NaN with which pandas marks an empty one."""
    value = values.get(column)
    return None if isinstance(value, float) and math.isnan(value) else value


def kind_of(file: object) -> str | None:
    """Return the kind that a file's ending tells. Of a list, the first item counts."""
    file = file[0] if isinstance(file, list) and file else file
    name = file.get("path") if isinstance(file, dict) else file
    stem, _, ending = name.partition("?")[0].rpartition(".") if isinstance(name, str) else ("", "", "")
    return KINDS.get(ending.strip().lower()) if stem else None


def hinted_kinds(column: str) -> list[str]:
    """Return the kinds of media that an id column's name suggests."""
    named = [kind for kind, hint in _HINTS.items() if re.search(rf"(^|_)({hint})(_|id|name|$)", column)]
    return named or (["audio", "video"] if re.match("youtube|yt|clip|file|fname", column) else [])


def natural(name: str) -> list[int | str]:
    """Return a key by which `frame_2` sorts before `frame_10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]


def _series(columns: Mapping[str, str]) -> dict[str, list[str]]:
    """Return, by their stem, the runs of columns whose names end in a, b, c or in 0, 1, 2 or in 1, 2, 3."""
    stems: dict[str, dict[str, str]] = {}
    for name, column in columns.items():
        if match := _NUMBERED.fullmatch(name):
            stems.setdefault(match[1], {})[match[2].lstrip("0") or "0"] = column
    found = {}
    for stem, members in stems.items():
        for ends in (ascii_lowercase, map(str, itertools.count("0" not in members))):
            if len(run := [members[end] for end in itertools.takewhile(members.__contains__, ends)]) > 1:
                found[stem] = run
    return found
