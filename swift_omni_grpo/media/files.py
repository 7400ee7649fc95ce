"""Opens a file for a decoder, and refuses one that is beyond the limits."""

import io
import os
from typing import IO, Any

import av
import numpy as np
import requests
from urllib3 import Retry

from swift_omni_grpo.media.job import Source
from swift_omni_grpo.media.timeline import Unreadable, refuse_if_longer

SHORTEST_AUDIO = 0.05  # seconds; less makes no token


def open_source(source: Source, limit: int) -> IO[bytes]:
    """Return a source's content as a file. A URL is downloaded, up to `limit` bytes."""
    if source.location is None:
        return io.BytesIO(source.content or b"")
    try:
        return _download(source.location, limit) if source.is_url else open(source.location, "rb")
    except FileNotFoundError:
        raise Unreadable("it does not exist") from None


def _download(url: str, limit: int) -> IO[bytes]:
    file = io.BytesIO()
    with requests.Session() as session:
        retry = Retry(total=3, backoff_factor=1, status_forcelist=(429, 500, 502, 503, 504))
        session.mount(url, requests.adapters.HTTPAdapter(max_retries=retry))
        timeout = float(os.environ.get("SWIFT_TIMEOUT", "20"))
        response = session.get(url, stream=True, timeout=timeout if timeout > 0 else None)
        response.raise_for_status()
        refuse_if_oversized(int(response.headers.get("Content-Length", 0)), limit)
        for chunk in response.iter_content(1 << 20):
            file.write(chunk)
            refuse_if_oversized(file.tell(), limit)
    return file


def refuse_if_oversized(size: int, limit: int) -> None:
    if size > limit:
        raise Unreadable(f"it is larger than OMNI_GRPO_MAX_MEDIA_GB, {limit / 1e9:g}")


def open_container(file: IO[bytes], options: dict[str, Any]) -> Any:
    file.seek(0)
    # A playlist under a video's name must not make FFmpeg open anything else.
    container = av.open(file, "r", container_options={"protocol_whitelist": "none"}, metadata_errors="ignore")
    refuse_if_longer((container.duration or 0) / 1e6, options["max_seconds"])
    return container


def refuse_if_larger(width: int, height: int, options: dict[str, Any]) -> None:
    if width * height > options["max_pixels"]:
        megapixels = options["max_pixels"] / 1e6
        raise Unreadable(f"it is {width} x {height}, and OMNI_GRPO_MAX_MEDIA_MEGAPIXELS is {megapixels:g}")


def require_finite(audio: np.ndarray) -> np.ndarray:
    if not np.isfinite(audio).all():
        raise Unreadable("its audio holds NaN or infinite samples")
    return audio
