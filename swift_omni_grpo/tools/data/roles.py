"""Tells which of a source's columns has which role."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from string import ascii_lowercase
from typing import Any

from swift_omni_grpo.tools.data import cells
from swift_omni_grpo.tools.data.names import MEDIA, MEDIA_ROLES, ROLE_OF, ROLES, kind_of, natural_key
from swift_omni_grpo.tools.data.reader import Values

_OPTION_STEMS = ("option", "options", "choice", "choices", "opt", "candidate", "a", "")
_NUMBERED = re.compile(r"(.*?)_?(\d+|[a-z])")
_FILE_ID = re.compile(r"(.*_)?(id|name|key|clip|file|path|stem|fname|filename)|.*(vid|ytid|videoid|audioid|imageid)")
_HINTS = {"video": "vid|video", "audio": "audio|wav|sound", "image": "image|img"}


class Roles:
    """The columns of each role, in snake case. Those that the user has `given` come before those with a usual name."""

    def __init__(self, sample: Sequence[Values], given: Mapping[str, str], declared: Mapping[str, str]) -> None:
        """Assign the roles. `declared` holds the kind of each column that the source itself marks as media."""
        self.sample, self.given, self.declared = sample, given, declared
        self.present = dict.fromkeys(name for values in sample for name in values)
        self.columns: dict[str, list[str]] = {}
        for column, name in given.items():
            if column in self.present and name in ROLE_OF:
                self.columns.setdefault(ROLE_OF[name], []).append(column)
        self.chosen = set(self.columns)  # the roles that the user gave
        free = [column for column in self.present if column not in given]
        for role, names in ROLES.items():
            found = [name for name in names if name in free][:1]
            if role in MEDIA:
                numbered = (name for name in free if re.fullmatch(rf"({'|'.join(names)})_?\d+", name))
                found += sorted(numbered, key=natural_key)
                found = found or [name for name in free if declared.get(name) == role][:1]
            if found and self._suits(role, found[0]):
                self.columns.setdefault(role, found)
        self.series = _series({given.get(column, column): column for column in self.present})
        if "question" in self and (stems := [stem for stem in _OPTION_STEMS if stem in self.series]):
            self.columns.setdefault("options", self.series[stems[0]])
        self.spare = [column for column in free if column not in itertools.chain(*self.columns.values())]
        self.ids = list(filter(_FILE_ID.fullmatch, free))  # columns that may name a file without its ending
        self.media = {column: role for role in MEDIA_ROLES for column in self.columns.get(role, ())}
        self.kinds = {self.kind_in(column) if role == "file" else role for column, role in self.media.items()} - {None}

    def _suits(self, role: str, column: str) -> bool:
        """Return whether the cells suit a role whose usual names have other meanings too."""
        if role == "file":
            return not self.first_of(MEDIA) and bool(self.kind_in(column))
        if role == "span":
            return any(cells.parses(cells.spans, values.get(column)) for values in self.sample)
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
        """Return the first of these roles that the user gave, else the first that has a column, else ""."""
        return min(filter(self.__contains__, roles), key=lambda role: role not in self.chosen, default="")

    def kind_in(self, column: str) -> str | None:
        """Return the kind of the files that a column holds, if the source or their endings tell it."""
        kinds = (kind_of(values.get(column)) for values in self.sample)
        return self.declared.get(column) or next(filter(None, kinds), None)

    def ignoring_cuts(self) -> dict[str, str]:
        """Return the --columns with which each file is taken whole."""
        return {name: "ignore" for name in self.present if ROLE_OF.get(self.given.get(name, name)) in ("start", "end")}


def cell(values: Values, column: str) -> Any:
    """Return a cell, or None for the NaN with which pandas marks an empty one."""
    value = values.get(column)
    return None if isinstance(value, float) and math.isnan(value) else value


def hinted_kinds(column: str) -> list[str]:
    """Return the kinds of media that an id column's name suggests."""
    named = [kind for kind, hint in _HINTS.items() if re.search(rf"(^|_)({hint})(_|id|name|$)", column)]
    return named or (["audio", "video"] if re.match("youtube|yt|clip|file|fname", column) else [])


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
