import functools
import os

import pytest
from hypothesis import settings

from swift_omni_grpo.tools.demo import recipes
from tests.support import media
from tests.support.runs import MEDIA

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

FAMILIES = ["qwen3_omni_moe", "qwen2_5_omni"]

# Tests that run ms-swift in this process read media as the child processes do.
os.environ.update({name: str(value) for name, value in (recipes.MEDIA | recipes.LOCAL | MEDIA).items()})


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """For this process and its children, in the place of the user's own."""
    folder = tmp_path_factory.mktemp("cache")
    os.environ["OMNI_GRPO_CACHE_DIR"] = str(folder)
    return folder


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    """miniature(family, **options) gives a checkpoint's folder, built once."""
    built = {}

    def build(family, **options):
        from tests.support.families import BUILDERS
        from tests.support.models import build_test_miniature

        key = (family, *sorted(options.items()))
        if key not in built:
            builder = BUILDERS.get(family, functools.partial(build_test_miniature, family))
            built[key] = builder(tmp_path_factory.mktemp(family), **options)
        return built[key]

    return build


@pytest.fixture(scope="session")
def kinds(tmp_path_factory):
    return media.every_kind(tmp_path_factory.mktemp("media"))


@pytest.fixture(scope="session")
def all_kinds(kinds, tmp_path_factory):
    """A data set with every kind of row."""
    return media.write_rows(tmp_path_factory.mktemp("data") / "all.jsonl", kinds.values())


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """A data set of eight short clips with sound."""
    folder = tmp_path_factory.mktemp("videos")
    rows = [media.row("<video>Which?", videos=[media.clip(folder / f"{seed}.mp4", seed=seed)]) for seed in range(8)]
    return media.write_rows(folder / "videos.jsonl", rows)
