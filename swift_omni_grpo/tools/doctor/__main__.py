"""Runs the doctor's checks in a child process, and appends a JSON line to a file for each finding and progress step."""

import json
import sys
from dataclasses import asdict

from swift_omni_grpo.tools.doctor.examination import examine
from swift_omni_grpo.utils.recipe import Recipe


def main(replies: str, rows: str, path: str, *flags: str) -> None:
    with open(replies, "a") as file:

        def reply(**content: object) -> None:
            print(json.dumps(content), file=file, flush=True)

        for finding in examine(Recipe.load(path, flags), int(rows) or None, lambda *state: reply(progress=state)):
            reply(finding=asdict(finding))
        reply(finished=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
