"""The suite starts some hundred interpreters, and each spends seconds of its imports in the garbage collector."""

import gc
import os

if "PYTEST_CURRENT_TEST" in os.environ:
    gc.set_threshold(200_000)

if "TRITON_INTERPRET" in os.environ:  # vLLM uses Triton on a CPU only if it finds a backend of that name
    from types import SimpleNamespace

    from triton.backends import backends

    backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False), compiler=None)
