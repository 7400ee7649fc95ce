"""Puts the page together. It has no script, and its content security policy lets it load nothing."""

import base64
import hashlib
import itertools
import os
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import jinja2

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tools.report import incidents, previews
from swift_omni_grpo.tools.report.formatting import as_text, duration, figure
from swift_omni_grpo.tools.report.groups import Group, groups_of
from swift_omni_grpo.tools.report.metrics import Metrics
from swift_omni_grpo.tools.report.stored_run import Run, load
from swift_omni_grpo.tools.report.waiting import Waiting
from swift_omni_grpo.utils.files import require_free, write_whole
from swift_omni_grpo.utils.versions import VERSION
from swift_omni_grpo.utils.wording import plural, shorten

_TEMPLATES = Path(__file__).parent / "templates"
_FOOTER = b"<footer>Made by swift-omni-grpo "
_ROWS = 200  # of a table
_EACH_KIND = 25
# Named one by one: args.json also holds tokens and passwords.
_RECIPE = (
    "model", "model_type", "torch_dtype", "tuner_type", "dataset", "val_dataset", "reward_funcs", "reward_weights",
    "num_generations", "per_device_train_batch_size", "gradient_accumulation_steps", "global_world_size",
    "learning_rate", "beta", "temperature", "max_completion_length", "loss_type", "use_vllm", "vllm_mode",
    "resume_from_checkpoint", "global_batch_size", "micro_batch_size", "lr",
    "tensor_model_parallel_size", "expert_model_parallel_size", "pipeline_model_parallel_size", "mcore_model",
    "mcore_adapter", "swift_version",
)  # fmt: skip
# A browser drops or hides these; their visible symbols show that the model wrote them.
_CONTROLS = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n\r"}
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_TEMPLATES),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters.update(figure=figure, duration=duration, plural=plural, shorten=shorten, step=incidents.step_of)


@dataclass(frozen=True)
class Report:
    """A written page, with what the command prints about it."""

    path: Path
    status: incidents.Status
    notes: list[str]


def write_report(
    folder: Path,
    output: Path | None = None,
    *,
    groups: int = 6,
    media: bool = True,
    fetch_urls: bool = False,
    overwrite: bool = False,
) -> Report:
    """Write the page on the run in `folder`; by default, as report.html in the run's own folder."""
    try:
        run = load(Path(folder).expanduser().resolve())
    except OSError as error:
        raise ConfigError(f"{error.filename} cannot be read: {error.strerror}. Check its permissions.") from error
    path = Path(output or run.folder).expanduser()
    path = path / "report.html" if os.path.isdir(path) else path
    if path.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"{path} is neither a folder nor a name that ends in .html. Give --output one of these.")
    is_report = os.path.isfile(path) and os.access(path, os.R_OK) and _FOOTER in path.read_bytes()
    require_free(path, (), overwrite=overwrite or is_report, remedy="It is no report. ")
    status, shown, waiting = incidents.status(run), groups_of(run, groups), Waiting.of(run)
    if media:
        previews.fill([one for group in shown for one in group.previews], Settings.load(), fetch_urls=fetch_urls)
    run.notes = list(dict.fromkeys(run.notes))
    write_whole(path, [_render(run, status, shown, waiting).translate(_CONTROLS)], errors="backslashreplace")
    return Report(path, status, run.notes)


def _render(run: Run, status: incidents.Status, groups: list[Group], waiting: Waiting | None) -> str:
    style = (_TEMPLATES / "page.css").read_text(encoding="utf-8")
    happened = list(map(incidents.Incident, run.events))
    # Each kind is counted on its own, so that a flood of one kind hides no other.
    counters = {one.kind: itertools.count() for one in happened}
    return _ENVIRONMENT.get_template("page.html").render(
        run=run,
        status=status,
        groups=groups,
        waiting=waiting,
        metrics=Metrics(run, happened),
        incidents=[one for one in reversed(happened) if next(counters[one.kind]) < _EACH_KIND][:_ROWS],
        counts=Counter((one.title, one.tone) for one in happened).most_common(12),
        quarantined=run.quarantined[::-1][:_ROWS],
        recipe={key: as_text(run.args[key]) for key in _RECIPE if run.args.get(key) not in (None, [])},
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        made=incidents.utc(time.time()),
        version=VERSION,
    )
