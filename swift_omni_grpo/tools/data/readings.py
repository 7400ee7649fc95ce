"""Lists every way in which a source's columns and answers can be read as a task."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from swift_omni_grpo.rewards.labels import gold_yes_no
from swift_omni_grpo.tools.data import cells
from swift_omni_grpo.tools.data.builder import GROUNDING, TEXTS
from swift_omni_grpo.tools.data.choices import LETTER, options_of, position
from swift_omni_grpo.tools.data.files import MediaFiles, length_of, within
from swift_omni_grpo.tools.data.names import ANSWER_ROLES, MEDIA, ROLE_OF
from swift_omni_grpo.tools.data.roles import Roles, Values, hinted_kinds
from swift_omni_grpo.tools.data.task import TASKS, answer_in

MOST_LABELS = 200  # that a prompt lists
_PROBED = 20  # rows whose files are looked for
_NUMBER = re.compile(r"[-+\u2212$€£]?\d*[\d.,]*\d(?:[eE][-+]?\d+|/\d+)? ?%?")
_QUANTITY = re.compile(rf"{_NUMBER.pattern} ?\S{{1,12}}")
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
class TaskInference:
    """Finds the readings that fit a source's rows. It reads all of them where the answers decide."""

    rows: Callable[[], Iterator[Values]]
    files: MediaFiles

    def readings(self, roles: Roles, task: str | None) -> list[Reading]:
        """Return each reading that fits, the likeliest first. A given `task` leaves only its own."""
        found = [media | one for media in self._media(roles) for one in self._tasks(roles.giving(media.columns), task)]
        is_refused = len(found) > 1 or any(reading.doubt for reading in found)
        return [one | cut for one in found for cut in self._cuts(roles.giving(one.columns), one.task, is_refused)]

    def labels(self, roles: Roles, role: str) -> list[str]:
        """Return the distinct answers in a role's column. It stops at one more than a prompt lists."""
        found: set[str] = set()
        for answer in self._answers(roles, role):
            found.add(answer)
            if len(found) > MOST_LABELS:
                break
        return sorted(found)

    def _answers(self, roles: Roles, role: str) -> Iterator[str]:
        texts = (str(cell) for values in self.rows() if (cell := roles.get(values, role)) is not None)
        return (answer_in(text) for text in texts if cells.parses(answer_in, text))

    def _media(self, roles: Roles) -> list[Reading]:
        """Return the ways to read columns that hold files, or name them by an id, and have no role."""
        others = {}
        for column in roles.spare:
            is_alias = column in ROLE_OF or column in roles.ids  # such as the `path` beside an embedded `audio`
            if (kind := roles.kind_in(column)) and not (is_alias and kind in roles.kinds):
                others[column] = kind
        if others and (roles.kinds or len(others) > 1):
            ignored, doubt = dict.fromkeys(others, "ignore"), f"There are media in {', '.join(others)}."
            fewer = [ignored] if roles.kinds else [ignored | {column: kind} for column, kind in others.items()]
            return [Reading(None, columns, doubt) for columns in (roles.media | others, *fewer)]
        if others or roles.media:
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
        is_lone = not (roles.first_of(("end", "duration")) or "start" in roles.chosen)
        if task == "span" or not (start := roles.column("start")) or not (is_lone or is_refused):
            return [Reading()]
        doubt = f"The column {start} may say where to cut each file, or where it was cut from."
        whole = Reading(None, roles.ignoring_cuts(), doubt)
        if not all(cells.parses(self._require_start_in_file, roles, values) for values in roles.sample[:_PROBED]):
            return [whole]
        return [whole, Reading(None, {start: "start"}, doubt)] if is_lone else [Reading()]

    def _require_start_in_file(self, roles: Roles, values: Values) -> None:
        role = roles.first_of(("audio", "video", "file"))
        start, fps = (cells.seconds(name, roles.get(values, name)) for name in ("start", "fps"))
        if isinstance(name := roles.get(values, role), str):
            path = self.files.locate(role if role in MEDIA else "audio", name)
            within(path, length_of(path, fps), start or 0, None, lambda _: None)

    def _tasks(self, roles: Roles, task: str | None) -> list[Reading]:
        """Return the readings of the task that the user named, or else of each task that the columns allow."""
        if task in GROUNDING and not (task == "span" and "start" in roles):
            return self._grounded(roles, task, roles.first_of(TASKS[task].roles)) or [Reading(task)]
        if task:
            return (self._choices(roles) if task == "choice" else []) or [Reading(task)]
        target = roles.first_of(TASKS["choice"].roles)
        is_asked = roles.first_of(("question", "options")) or not roles.first_of(_TASK_OF)
        if not (target and is_asked) or roles.first_of((target, *_TASK_OF, "span", "box", "box_xywh")) != target:
            return self._described(roles)
        if "problem_type" in roles:
            return [Reading(None, one.columns, one.doubt) for one in self._answer_roles(roles, least=1)] or [Reading()]
        choices = self._choices(roles)
        if choices and not any("options" in reading.columns.values() for reading in choices):
            return choices  # the options are in columns with that role, or in the question's text
        return choices + ([Reading("label")] if target == "label" else self._answered(roles, target, bool(choices)))

    def _described(self, roles: Roles) -> list[Reading]:
        """Return the readings of rows that have a transcript, a caption or the like in the place of an answer."""
        kinds, chosen = roles.kinds, [role for role in _TASK_OF if role in roles.chosen]
        found = self._grounded(roles, "span", roles.first_of(["span"])) if kinds & {"audio", "video"} else []
        found += self._grounded(roles, "box", roles.first_of(("box", "box_xywh"))) if "image" in kinds else []
        tasks = [_TASK_OF[role] for role in chosen or filter(roles.__contains__, _TASK_OF)]
        if "transcription" in tasks and "audio" not in kinds:
            is_text = "transcript" not in chosen and "transcri" not in roles.column("transcript")
            tasks = [task for task in tasks if task != "transcription" or "video" in kinds or (kinds and not is_text)]
            tasks += ["caption"] if is_text and kinds else []
        if "span" in roles and not chosen:  # the text tells of the span, not of the whole file
            tasks = [task for task in tasks if task == "transcription" and "audio" in kinds]
        is_event = roles.first_of(("question", "caption")) or ("transcript" in roles and "audio" not in kinds)
        if not found and is_event and {"start", "end"} <= roles.columns.keys() - roles.chosen:
            found = [Reading("span")]
        doubt = "It has a question, but no column with the role answer." if "question" in roles and not chosen else ""
        return found + [Reading(task, doubt=doubt) for task in dict.fromkeys(tasks)]

    def _grounded(self, roles: Roles, task: str, role: str) -> list[Reading]:
        """Return the readings of the spans or boxes in the column with `role`. Without a role, try every column."""
        if role:
            return [Reading(task)] if task == "span" else self._boxes(roles, task, roles.column(role))
        found = []
        for column in roles.spare if roles.first_of(TEXTS) else ():
            read = cells.spans if task == "span" else _sized_boxes
            if all(cells.parses(read, values.get(column)) for values in roles.sample):
                doubt = Reading(doubt=f"The column {column} may hold each row's {TASKS[task].roles[0]}.")
                readings = [Reading(task, {column: "span"})] if task == "span" else self._boxes(roles, task, column)
                found += [reading | doubt for reading in readings]
        return found

    def _boxes(self, roles: Roles, task: str, column: str) -> list[Reading]:
        """Return the readings of a column of boxes: as two corners, and as a corner and a size if some need that."""
        if column == roles.column("box_xywh") or "box" in roles.chosen:
            return [Reading(task)]
        boxes, corners = (values.get(column) for values in self.rows()), Reading(task, {column: "box"})
        if any(cells.parses(_sized_boxes, box) and not cells.parses(cells.boxes, box) for box in boxes):
            return [Reading(task, {column: "box_xywh"}, f"Not every box in {column} fits [x1, y1, x2, y2]."), corners]
        return [corners]

    def _choices(self, roles: Roles) -> list[Reading]:
        """Return the readings with options: in their own columns, in the question, or in columns of any name."""
        half = 1 if "problem_type" in roles else len(roles.sample) / 2
        if found := self._answer_roles(roles, least=0 if "options" in roles else half):
            return found
        lists = [[name] for name in roles.spare if isinstance(cells.literal(roles.sample[0].get(name)), list | dict)]
        for columns in [*(run for run in roles.series.values() if set(run) <= set(roles.spare)), *lists]:
            given, doubt = dict.fromkeys(columns, "options"), f"The options may be in {', '.join(columns)}."
            options, answers = Reading(None, given), self._answer_roles(roles.giving(given), least=half)
            found += [options | answer | Reading(doubt=doubt) for answer in answers]
        return found

    def _answer_roles(self, roles: Roles, least: float) -> list[Reading]:
        """Return the ways of naming an option that fit most rows, if `least` answers of the sample name one."""
        target = roles.first_of(TASKS["choice"].roles)
        ways = [target] if target in ANSWER_ROLES else ANSWER_ROLES

        def named(values: Values) -> dict[str, str]:
            try:
                options, answer = options_of(roles, values), answer_in(str(roles.get(values, target)))
                return {way: options[at] for way in ways if (at := position(answer, options, way)) is not None}
            except ValueError:  # it is reported when the row is converted
                return {}

        if not target or sum(bool(named(values)) for values in roles.sample) < least:
            return []
        if target in ANSWER_ROLES:
            return [Reading("choice")]
        counts, picks = dict.fromkeys(ANSWER_ROLES, 0), dict.fromkeys(ANSWER_ROLES, 0)
        for seen, values in enumerate(self.rows(), 1):
            for way, option in named(values).items():
                counts[way], picks[way] = counts[way] + 1, hash((picks[way], seen, option))
            # One way fits the whole sample, and each other misses a tenth. A later row that it misses is faulty.
            if seen == len(roles.sample) == max(counts.values()) and sorted(counts.values())[-2] <= 0.9 * seen:
                break
        # Ways that pick the same options count as one.
        best = {picks[way]: way for way in reversed(ANSWER_ROLES) if counts[way] == max(counts.values())}
        column = roles.column(target)
        doubt = f"The column {column} may name the right option in two ways: answer_index counts from 0, and "
        doubt = (doubt + "answer_number from 1.") * (len(best) > 1)
        return [Reading("choice", {column: way}, doubt) for way in ANSWER_ROLES if way in best.values()]

    def _answered(self, roles: Roles, target: str, has_options: bool) -> list[Reading]:
        """Return the readings that the forms of all the answers allow."""
        forms = Counter(form for answer in self._answers(roles, target) for form in _forms(answer))
        count, found = forms["any"], []
        tasks = ["number", "yes-no", "box"]
        certain = [task for task in tasks if forms[task] == count > 0]
        # These are never certain: 2020-2021 is no span, and a letter may be a label.
        tasks += ["span"] * bool(roles.kinds & {"audio", "video"}) + ["choice"] * (not has_options)
        for task in certain or [task for task in tasks if 2 * forms[task] >= count > 0]:
            doubt = f"Of {count} answers, {forms[task]} suit the task {task}." * (forms[task] < count)
            if task == "choice":
                doubt = "The answers are letters, but no options were found. Give their columns the role options."
            readings = self._boxes(roles, task, roles.column(target)) if task == "box" else [Reading(task)]
            found += [reading | Reading(doubt=doubt) for reading in readings]
        if certain:
            return found
        if 2 * forms["quantity"] >= count > 2 * forms["number"]:
            found.append(Reading("number"))
        distinct = len(self.labels(roles, target))
        if distinct <= MOST_LABELS and (forms["short"] == count or 2 * distinct <= count):
            found.append(Reading("label"))
        doubt = "Its question has options, but its answer names none." if options_of(roles, roles.sample[0]) else ""
        return [*found, Reading("free-text", doubt=doubt)]


_sized_boxes = functools.partial(cells.boxes, sized=True)


@functools.lru_cache(maxsize=1024)
def _forms(answer: str) -> tuple[str, ...]:
    """Return the tasks that an answer suits, and whether it is a quantity or short."""
    if answer.isdecimal() and answer not in ("0", "1"):  # the most common case, and the cheapest
        return "any", "short", "number", "quantity"
    words, is_number = len(answer.split()), _NUMBER.fullmatch(answer)
    is_numeric = answer[0] in "[(" or answer[0].isdigit()
    is_box = is_numeric and cells.parses(_sized_boxes, answer)
    is_word = words == 1 and len(answer.rstrip(".0")) < (2 if is_number else 10)
    forms = {
        "any": True,
        "short": words <= 3,
        "number": is_number and not is_box,
        "quantity": _QUANTITY.fullmatch(answer),
        "yes-no": is_word and gold_yes_no(answer) is not None,
        "choice": LETTER.fullmatch(answer) and answer.upper() not in ("Y", "N"),
        "box": is_box,
        "span": is_numeric and not is_number and cells.parses(cells.spans, answer),
    }
    return tuple(form for form, holds in forms.items() if holds)
