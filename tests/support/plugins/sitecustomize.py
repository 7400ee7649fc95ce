"""The suite starts some hundred interpreters, and each spends seconds of its imports in the garbage collector."""

import gc
import os

if "PYTEST_CURRENT_TEST" in os.environ:
    gc.set_threshold(200_000)
