"""The example notebook, in a real kernel."""

import base64
import io
import re

import nbformat
import numpy as np
import pytest
import soundfile
from nbclient import NotebookClient
from PIL import Image

from swift_omni_grpo.tools.demo import recipes
from tests.support.runs import ROOT

# Run in the kernel, after the notebook's own cells.
CHECKS = """
import sys
last = lambda run, name: sum(run.curve(f"rewards/{name}/mean")[1][-3:]) / 3
assert last(colour_only, "mine") > 0.8 and last(both, "omni_choice") > max(last(colour_only, "omni_choice"), 0.5)
assert both.curve("rewards/mine/mean") == both.curve("rewards/omni_choice/mean")  # the second definition was used
assert both.output_dir != colour_only.output_dir and (both.checkpoint / "config.json").exists()
assert "swift" not in sys.modules
"""


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_the_notebook_shows_the_media_and_trains_twice(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "reward_notebook.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS))
    env = recipes.clean_environment() | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(tmp_path / "ipython")}
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute(env=env)
    nbformat.write(notebook, tmp_path / "executed.ipynb")

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.data for output in outputs if "data" in output]
    printed = "".join(output.get("text", "") for output in outputs)
    assert sum("image/png" in data for data in shown) == 2
    assert printed.count("step 1/") == 2 and "no problem found" in printed and "INFO" not in printed

    (page,) = (data["text/html"] for data in shown if "text/html" in data)
    *frames, wave = (io.BytesIO(base64.b64decode(text)) for text in re.findall(r'base64,([^"]+)', page))
    pixels = np.array([Image.open(frame) for frame in frames])
    sound, rate = soundfile.read(wave)
    assert pixels.shape == (4, 64, 64, 3) and pixels.mean((0, 1, 2)).argmax() == 0  # row 1 is red, resized from 56
    assert 2000 <= np.abs(np.fft.rfft(sound)).argmax() * rate / len(sound) <= 3000  # and high
