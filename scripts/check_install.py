"""Checks what pip and uv make of the README's install commands, in new virtual environments outside the checkout.

Both only resolve; nothing but torch is installed. `make check-install` runs it.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from swift_omni_grpo.utils import versions

ROOT = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv", "pip", "install"]
TORCH = f"torch=={versions.TESTED['torch'][0]}.0"


def resolved(installer: str, python: Path, target: str) -> dict[str, str]:
    """Return the version of each package that the installer would add or replace."""
    if installer == "uv":
        said = run(*UV, "--python", python, "--dry-run", target).stderr
        return dict(re.findall(r"^ \+ ([\w.-]+)==(\S+)", said, re.M))
    report = json.loads(run(python, "-m", "pip", "install", "--dry-run", "--quiet", "--report", "-", target).stdout)
    about = [item["metadata"] for item in report["install"]]
    return {one["name"].lower().replace("_", "-"): one["version"] for one in about}


def run(*words: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, words)), cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, words))} failed:\n{done.stderr[-3000:]}")
    return done


def main() -> list[str]:
    faults = []
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", "venv", "--upgrade-deps", folder)
        python = Path(folder, "bin", "python")
        for installer in ("uv", "pip"):
            found = resolved(installer, python, ".[vllm,deepspeed]")
            print(f"{installer}:", *(f"{name} {found[name]}," for name in (*versions.TESTED, "datasets")), flush=True)
            faults += versions.untested({name: found[name] for name in versions.TESTED})
        run(*UV, "--python", python, TORCH)
        for installer in ("uv", "pip"):
            found = resolved(installer, python, ".")
            print(f"{installer}, beside {TORCH}: torch {found.get('torch', 'stays')}", flush=True)
            faults += [f"{installer} would replace {TORCH}."] * ("torch" in found)
    return faults


if __name__ == "__main__":
    sys.exit("\n".join(main()) or 0)
