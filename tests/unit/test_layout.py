"""The rules of docs/design.md that import-linter cannot hold."""

import re
from collections import Counter

import pytest

from tests.support.runs import ROOT

PACKAGE = ROOT / "swift_omni_grpo"
SOURCE = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
_MAY_NAME_A_FAMILY = ("models/", "patches/families/", "tools/demo/")


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (r"\.thinker\b|[\"'](qwen2_5_omni|qwen3_omni_moe|qwen3_5)[\"']", ("models/", "tools/demo/")),
        (r"(?i)templates\.qwen|qwen\w*(template|_vit|processor)|smolvlm\w*[(:]|gemma", _MAY_NAME_A_FAMILY),
        (r"unittest|\bmock\b|\bexec\(|trainer: Any", ()),
        (r"^@(patch|wrapping)\(", ("patches/",)),
        (r"(?<!def )temporarily\(", ("patches/", "backends/")),
    ],
)
def test_what_has_one_place_stays_there(pattern, allowed):
    assert not [
        name for name, text in SOURCE.items() if re.search(pattern, text, re.M) and not name.startswith(allowed)
    ]


def test_no_folder_but_the_tools_holds_over_a_fifth_and_a_step_fits_one_file():
    lines = Counter()
    for name, text in SOURCE.items():
        lines[name.partition("/")[0]] += text.count("\n")
    assert {name for name, count in lines.items() if count > lines.total() / 5} <= {"tools"}
    assert SOURCE["backends/transformers/step.py"].count("\n") < 200


def test_a_familys_spec_is_short():
    families = [text for name, text in SOURCE.items() if re.fullmatch(r"models/(?!spec|__)\w+\.py", name)]
    assert len(families) >= 8 and max(text.count("\n") for text in families) <= 80


def test_the_docs_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {file}#{anchor}"
