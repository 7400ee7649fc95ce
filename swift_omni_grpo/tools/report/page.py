"""Puts the page together. It has no script, and its content security policy lets it load nothing."""

import base64
import functools
import hashlib
import os
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import jinja2

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tools.report import incidents, previews
from swift_omni_grpo.tools.report.figures import duration, figure, spelt
from swift_omni_grpo.tools.report.groups import groups_of
from swift_omni_grpo.tools.report.metrics import Metrics
from swift_omni_grpo.tools.report.stored_run import Run, load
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


@dataclass(frozen=True)
class Report:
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
    require_free(path, (), overwrite=overwrite or _is_report(path), remedy="It is no report. ")
    status, shown = incidents.status(run), groups_of(run, groups)
    if media:
        previews.fill([one for group in shown for one in group.media], Settings.load(), fetch_urls=fetch_urls)
    run.notes = list(dict.fromkeys(run.notes))
    write_whole(path, [_render(run, status=status, groups=shown)], errors="backslashreplace")
    return Report(path, status, run.notes)


def _is_report(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK) and _FOOTER in path.read_bytes()


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "duration": duration, "plural": plural, "shorten": shorten}
    environment.filters["step"] = incidents.step_of
    return environment.get_template("page.html")


def _render(run: Run, **parts: object) -> str:
    style = (_TEMPLATES / "page.css").read_text(encoding="utf-8")
    happened = list(map(incidents.incident, run.events))
    page = _template().render(
        run=run,
        metrics=Metrics(run, happened),
        incidents=_some_of_each(happened),
        counts=Counter((one.title, one.tone) for one in happened).most_common(12),
        quarantined=run.quarantined[::-1][:_ROWS],
        recipe={key: spelt(run.args[key]) for key in _RECIPE if run.args.get(key) not in (None, [])},
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        made=incidents.clock(time.time()),
        version=VERSION,
        **parts,
    )
    return page.translate(_CONTROLS)


def _some_of_each(happened: list[incidents.Incident]) -> list[incidents.Incident]:
    """Return the latest incidents of each kind, newest first, so that a flood of one kind hides no other."""
    seen: Counter[str] = Counter()
    kept = []
    for one in reversed(happened):
        seen[one.kind] += 1
        if seen[one.kind] <= _EACH_KIND:
            kept.append(one)
    return kept[:_ROWS]
