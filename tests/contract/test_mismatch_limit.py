"""The drift alarm's default limit follows from the dtypes of both sides."""

from types import SimpleNamespace

import pytest


@pytest.mark.parametrize(("dtypes", "exact"), [([], True), (["float32"], True), (["float32", "bfloat16"], False)])
def test_the_tight_limit_needs_every_server_in_fp32(dtypes, exact):
    from swift_omni_grpo.backends.base import BaseBackend

    client = SimpleNamespace(servers=[SimpleNamespace(description={"dtype": f"torch.{name}"}) for name in dtypes])
    assert BaseBackend.served_in_fp32(SimpleNamespace(gather=list), client) == exact
