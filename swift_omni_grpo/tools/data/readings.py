"""Lists every way in which a source's columns and answers can be read as a task."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from swift_omni_grpo.rewards.labels import gold_yes_no
from swift_omni_grpo.tools.data import cells
from swift_omni_grpo.tools.data.choices import LETTER, options_of, position
from swift_omni_grpo.tools.data.files import MediaFiles
from swift_omni_grpo.tools.data.names import MEDIA, ROLE_OF, WAYS
from swift_omni_grpo.tools.data.roles import Roles, Values, hinted_kinds
from swift_omni_grpo.tools.data.task import TASKS, answer_in

MOST_LABELS = 200  # that a prompt lists
_PROBED = 20  # rows whose files are looked for
_NUMBER = re.compile(r"[-+\u2212$€£]?\d*[\d.,]*\d(?:[eE][-+]?\d+|/\d+)? ?%?")
_QUANTITY = re.compile(rf"{_NUMBER.pattern} ?\S{{1,12}}")
_CUTS = ("start", "end")
_TASK_OF = {"transcript": "transcription", "translation": "translation", "label": "label", "caption": "caption"}


@dataclass(frozen=True)
class Reading:
    """One way to read a source: a value for --task, and further roles for --columns."""

    task: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    doubt: str = ""  # why the user must confirm it, even if it is the only one

    def __or__(self, other: "Reading") -> "Reading":
        return Reading(other.task or self.task, self.columns | other.columns, self.doubt or other.doubt)


@dataclass(frozen=True)
class Survey:
    """Finds the readings that fit a source's rows. It reads all of them where the answers decide."""

    rows: Callable[[], Iterator[Values]]
    files: MediaFiles

    def readings(self, roles: Roles, task: str | None) -> list[Reading]:
        """Return each reading that fits, the likeliest first. A given `task` leaves only its own."""
        found = []
        for media in self._media(roles):
            known = roles.giving(media.columns)
            found += [media | reading for reading in (self._named(known, task) if task else self._inferred(known))]
        is_refused = len(found) > 1 or any(reading.doubt for reading in found)
        return [one | cut for one in found for cut in self._cuts(roles.giving(one.columns), one.task, is_refused)]

    def _media(self, roles: Roles) -> list[Reading]:
        """Return the ways to read columns that hold files, or name them by an id, and have no role."""
        kinds, others = roles.kinds, {}
        for column in roles.spare:
            is_alias = column in ROLE_OF or column in roles.ids  # such as the `path` beside an embedded `audio`
            if (kind := roles.kind_in(column)) and not (is_alias and kind in kinds):
                others[column] = kind
        if others and (kinds or len(others) > 1):
            held = {column: kind for kind in MEDIA for column in roles.columns.get(kind, ())}
            held |= dict.fromkeys(roles.columns.get("file", ()), "file")
            ignored, doubt = dict.fromkeys(others, "ignore"), f"There are media in {', '.join(others)}."
            fewer = [ignored] if kinds else [ignored | {column: kind} for column, kind in others.items()]
            return [Reading(None, columns, doubt) for columns in (held | others, *fewer)]
        if others or roles.has_media:
            return [Reading(None, others)]
        found = [
            Reading(None, {column: kind})
            for column in roles.ids
            for kind in hinted_kinds(column) or MEDIA
            if any(self.files.find(kind, str(values.get(column))) for values in roles.sample[:_PROBED])
        ]
        doubt = f"No id names a file in {self.files.root.absolute()}. If the media are elsewhere, add --media-root."
        hinted = [Reading(None, {column: kind}, doubt) for column in roles.ids for kind in hinted_kinds(column)]
        return found or hinted or [Reading()]

    def _cuts(self, roles: Roles, task: str | None, is_refused: bool) -> list[Reading]:
        """Return the ways to read `start` and `end`: as a part of the file, or as where the file was cut from."""
        is_lone = "start" in roles and not ({"end", "duration"} & roles.columns.keys() or "start" in roles.chosen)
        if task == "span" or "start" not in roles or not (is_lone or is_refused):
            return [Reading()]
        start = roles.column("start")
        doubt = f"The column {start} may say where to cut each file, or where it was cut from."
        whole = Reading(None, ignoring_cuts(roles), doubt)
        if not all(cells.fits(functools.partial(self._starts_within, roles), row) for row in roles.sample[:_PROBED]):
            return [whole]
        return [whole, Reading(None, {start: "start"}, doubt)] if is_lone else [Reading()]

    def _starts_within(self, roles: Roles, values: Values) -> None:
        role = roles.first_of(("audio", "video", "file"))
        name, start = roles.get(values, role), cells.seconds("start", roles.get(values, "start"))
        if isinstance(name, str):
            path = self.files.locate(role if role in MEDIA else "audio", name)
            self.files.window(path, start or 0, None, cells.seconds("fps", roles.get(values, "fps")), lambda _: None)

    def _named(self, roles: Roles, task: str) -> list[Reading]:
        role = roles.first_of(TASKS[task].roles)
        if task == "choice":
            found = self._choices(roles)
        elif task in ("box", "point") and role:
            found = self._boxes(roles, task, roles.column(role))
        else:
            is_placed = role or (task == "span" and "start" in roles)
            found = [] if is_placed or task not in ("span", "box", "point") else self._places(roles, task)
        return found or [Reading(task)]

    def _inferred(self, roles: Roles) -> list[Reading]:
        target = roles.first_of(TASKS["choice"].roles)
        is_asked = "question" in roles or "options" in roles or roles.first_of(_TASK_OF) == ""
        other = roles.first_of((target, *_TASK_OF, "span", "box", "box_xywh"))
        if not (target and is_asked) or (other != target and target not in roles.chosen):
            return self._described(roles)
        if "problem_type" in roles:
            ways = self._ways(roles, {}, required=False)
            return [Reading(None, reading.columns, reading.doubt) for reading in ways] or [Reading()]
        if "options" in roles:
            return self._choices(roles)
        choices = self._choices(roles)
        if choices and all(reading.columns.keys() == {roles.column(target)} for reading in choices):
            return choices  # the options are in the question's text
        return choices + ([Reading("label")] if target == "label" else self._answered(roles, target, bool(choices)))

    def _described(self, roles: Roles) -> list[Reading]:
        """Return the readings of rows that have a transcript, a caption or the like in the place of an answer."""
        kinds = set(roles.kinds)
        places = self._places(roles, "span") if kinds & {"audio", "video"} else []
        places += self._places(roles, "box") if "image" in kinds else []
        targets = [role for role in _TASK_OF if role in roles.chosen] or [role for role in _TASK_OF if role in roles]
        tasks = [_TASK_OF[role] for role in targets]
        if "transcript" in targets and "audio" not in kinds:
            is_text = "transcript" not in roles.chosen and "transcri" not in roles.column("transcript")
            tasks = [task for task in tasks if task != "transcription" or "video" in kinds or (kinds and not is_text)]
            tasks += ["caption"] if is_text and kinds else []
        if "span" in roles and not roles.chosen & _TASK_OF.keys():  # the text tells of the span, not of the whole file
            tasks = [task for task in tasks if task == "transcription" and "audio" in kinds]
        is_speech = "audio" in kinds and not roles.first_of(("question", "caption"))
        is_event = roles.first_of(("question", "caption", "transcript")) and not is_speech
        if not places and is_event and {"start", "end"} <= roles.columns.keys() - roles.chosen:
            places = [Reading("span")]
        doubt = "It has a question, but no column with the role answer." * ("question" in roles)
        doubt *= not roles.chosen & _TASK_OF.keys()
        return places + [Reading(task, doubt=doubt) for task in dict.fromkeys(tasks)]

    def _places(self, roles: Roles, task: str) -> list[Reading]:
        """Return a reading for each column of spans, or of boxes, whatever its name."""
        role = roles.first_of(("span",) if task == "span" else ("box", "box_xywh"))
        if role:
            return [Reading(task)] if task == "span" else self._boxes(roles, task, roles.column(role))
        if not roles.first_of(("question", "caption", "transcript", "label")):
            return []
        read = cells.spans if task == "span" else functools.partial(cells.boxes, sized=True)
        found = []
        for column in roles.spare:
            if all(cells.fits(read, values.get(column)) for values in roles.sample):
                doubt = Reading(doubt=f"The column {column} may hold each row's {'span' if task == 'span' else 'box'}.")
                readings = [Reading(task, {column: "span"})] if task == "span" else self._boxes(roles, task, column)
                found += [reading | doubt for reading in readings]
        return found

    def _boxes(self, roles: Roles, task: str, column: str) -> list[Reading]:
        corners, sized = Reading(task, {column: "box"}), Reading(task, {column: "box_xywh"})
        if column == roles.column("box_xywh") or "box" in roles.chosen:
            return [Reading(task)]
        read = functools.partial(cells.boxes, sized=True)
        if any(cells.fits(read, row.get(column)) and not cells.fits(cells.boxes, row[column]) for row in self.rows()):
            return [sized | Reading(doubt=f"Not every box in {column} fits [x1, y1, x2, y2]."), corners]
        return [corners]

    def _choices(self, roles: Roles) -> list[Reading]:
        """Return the readings with options: in their own columns, in the question, or in columns of any name."""
        if "options" in roles:
            return self._ways(roles, {}, required=True)
        if found := self._ways(roles, {}, required=False):
            return found
        spare = roles.spare
        lists = [[name] for name in spare if isinstance(cells.literal(roles.sample[0].get(name)), list | dict)]
        for columns in [*(run for run in roles.series.values() if set(run) <= set(spare)), *lists]:
            given, doubt = dict.fromkeys(columns, "options"), f"The options may be in {', '.join(columns)}."
            found += [one | Reading(doubt=doubt) for one in self._ways(roles.giving(given), given, required=False)]
        return found

    def _ways(self, roles: Roles, given: dict[str, str], *, required: bool) -> list[Reading]:
        """Return the ways of naming an option that fit most rows. Unless `required`, few rows are too few."""
        target = roles.first_of(TASKS["choice"].roles)

        def named(values: Values) -> dict[str, str]:
            try:
                options, answer = options_of(roles, values), answer_in(str(roles.get(values, target)))
                return {way: options[at] for way in WAYS if (at := position(answer, options, way)) is not None}
            except ValueError:  # it is reported when the row is converted
                return {}

        least = 1 if "problem_type" in roles else len(roles.sample) / 2
        if not target or (not required and sum(bool(named(values)) for values in roles.sample) < least):
            return []
        if target in WAYS:
            return [Reading("choice", given)]
        counts, picks = Counter(dict.fromkeys(WAYS, 0)), dict.fromkeys(WAYS, 0)
        for seen, values in enumerate(self.rows(), 1):
            for way, option in named(values).items():
                counts[way] += 1
                picks[way] = hash((picks[way], seen, option))
            # One way fits the whole sample, and each other misses a tenth. A later row that it misses is faulty.
            if seen == len(roles.sample) == max(counts.values()) and sorted(counts.values())[-2] <= 0.9 * seen:
                break
        best = {picks[way]: way for way in reversed(WAYS) if counts[way] == max(counts.values())}
        column = roles.column(target)
        doubt = f"The column {column} may name the right option in two ways: answer_index counts from 0, and "
        doubt = (doubt + "answer_number from 1.") * (len(best) > 1)
        return [Reading("choice", given | {column: way}, doubt) for way in WAYS if way in best.values()]

    def _answered(self, roles: Roles, target: str, has_options: bool) -> list[Reading]:
        """Return the readings that the forms of all the answers allow."""
        tally: Counter[tuple[str, ...]] = Counter()
        distinct: set[str] = set()
        for values in self.rows():
            if (answer := roles.get(values, target)) is not None and (text := str(answer).strip()):
                tally[_forms(text)] += 1
                if len(distinct) <= MOST_LABELS:
                    distinct.add(text)
        forms = sum((Counter(dict.fromkeys(found, count)) for found, count in tally.items()), Counter[str]())
        column, count, kinds = roles.column(target), forms["any"], set(roles.kinds)
        tasks = (
            ["number", "yes-no", "box"] + ["span"] * bool(kinds & {"audio", "video"}) + ["choice"] * (not has_options)
        )
        # A letter may be a label, and 2020-2021 is no span.
        certain = [task for task in tasks if forms[task] == count > 0 and task not in ("choice", "span")]
        found = []
        for task in certain or [task for task in tasks if 2 * forms[task] >= count > 0]:
            doubt = f"Of {count} answers, {forms[task]} suit the task {task}." * (forms[task] < count)
            if task == "choice":
                doubt = "The answers are letters, but no options were found. Give their columns the role options."
            readings = self._boxes(roles, task, column) if task == "box" else [Reading(task)]
            found += [reading | Reading(doubt=doubt) for reading in readings]
        if certain:
            return found
        if 2 * forms["quantity"] >= count and "number" not in [reading.task for reading in found]:
            found.append(Reading("number"))
        if len(distinct) <= MOST_LABELS and (forms["short"] == count or 2 * len(distinct) <= count):
            found.append(Reading("label"))
        has_options = any(options_of(roles, values) for values in roles.sample[:1])
        return [
            *found,
            Reading("free-text", doubt="Its question has options, but its answer names none." * has_options),
        ]


def ignoring_cuts(roles: Roles) -> dict[str, str]:
    """Return the roles with which each file is taken whole."""
    return {column: "ignore" for column in roles.present if ROLE_OF.get(roles.given.get(column, column)) in _CUTS}


@functools.lru_cache(maxsize=1024)
def _forms(answer: str) -> tuple[str, ...]:
    """Return the tasks that an answer suits, and whether it is a quantity or short."""
    if answer.isdecimal() and answer not in ("0", "1"):  # the most common case, and the cheapest
        return "any", "short", "number", "quantity"
    answer = answer_in(answer) if cells.fits(answer_in, answer) else answer
    count, is_numeric = len(answer.split()), answer[0] in "[(" or answer[0].isdigit()
    is_number = bool(_NUMBER.fullmatch(answer))
    is_box = (
        is_numeric and answer.count(",") + count > 3 and cells.fits(functools.partial(cells.boxes, sized=True), answer)
    )
    forms = {
        "any": True,
        "short": count <= 3,
        "number": is_number and not is_box,
        "quantity": _QUANTITY.fullmatch(answer),
        "yes-no": count == 1
        and len(answer.rstrip(".0")) < (2 if is_number else 10)
        and gold_yes_no(answer) is not None,
        "choice": LETTER.fullmatch(answer) and answer.upper() not in ("Y", "N"),
        "box": is_box,
        "span": is_numeric and not is_number and cells.fits(cells.spans, answer),
    }
    return tuple(form for form, holds in forms.items() if holds)
