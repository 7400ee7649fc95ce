"""The way to the judge: a bounded number of requests at once, each with a deadline and a few retries."""

import asyncio
import functools
import random
import time
from collections import Counter
from email.utils import mktime_tz, parsedate_tz

import httpx

from swift_omni_grpo.errors import ConfigError, RewardError
from swift_omni_grpo.rewards.verdicts import INSTRUCTIONS, Case
from swift_omni_grpo.settings import PREFIX, Settings
from swift_omni_grpo.utils.host import logger

ATTEMPTS = 3
FIRST_PAUSE = 0.5
_SHARE_OF_DEADLINE = 0.8  # the rows that were graded must come back before the reward's own deadline drops them all
_QUIET_SECONDS = 30
_REFUSALS = {401: "JUDGE_API_KEY", 403: "JUDGE_API_KEY", 404: f"JUDGE_URL and {PREFIX}JUDGE_MODEL"}


class NoVerdict(Exception):
    def __init__(self, cause: str, detail: str = "", *, may_pass: bool = False, pause: float = 0) -> None:
        super().__init__(f"{cause}: {detail!r:.300}" if detail else cause)
        self.cause, self.may_pass, self.pause = cause, may_pass, pause


class Judge:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._url, self._instructions = settings, _endpoint(settings), _instructions(settings)
        self._place = self._url.netloc.decode()  # without any credentials that the URL holds
        key = settings.judge_api_key.get_secret_value().strip() if settings.judge_api_key else ""
        if not (key.isascii() and key.isprintable()):
            raise ConfigError(f"{PREFIX}JUDGE_API_KEY holds characters that no key has. Copy it again.")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._tls = httpx.create_ssl_context()  # slow to make, and bound to no event loop
        self._slots = functools.lru_cache(64)(lambda loop: asyncio.Semaphore(settings.judge_concurrency))
        self._has_answered = False
        self._sampling = {"temperature": 0}
        self._silent_since: float | None = None
        self._missed: Counter[str] = Counter()
        self._quiet_until: dict[str, float] = {}

    @staticmethod
    def configured() -> "Judge":
        """The judge of the present settings. A notebook may change them between runs."""
        return _judge_of(Settings.load())

    async def grade(self, case: Case) -> float | None:
        # A batch's rows all start together, so a deadline for each, queueing included, is one for the batch.
        deadline = _SHARE_OF_DEADLINE * self._settings.reward_timeout
        try:
            grade = await asyncio.wait_for(self._ask_with_retries(case), deadline)
        except asyncio.TimeoutError:
            self._report(NoVerdict(f"the batch was not graded within {deadline:g} s (see {PREFIX}REWARD_TIMEOUT)"))
        except NoVerdict as failure:
            self._report(failure)
        else:
            self._silent_since = None
            return grade
        return None

    async def _ask_with_retries(self, case: Case) -> float:
        for attempt in range(ATTEMPTS - 1):
            try:
                return await self._ask(case)
            except NoVerdict as failure:
                if not failure.may_pass:
                    raise
                await asyncio.sleep(max(FIRST_PAUSE * (2**attempt + random.random()), failure.pause))
        return await self._ask(case)

    async def _ask(self, case: Case) -> float:
        seconds = self._settings.judge_timeout
        async with self._slots(asyncio.get_running_loop()):
            try:
                # httpx's own timeouts start again with each byte that arrives.
                response = await asyncio.wait_for(self._post(case), seconds)
            except asyncio.TimeoutError:
                raise NoVerdict(f"no reply within {seconds:g} s ({PREFIX}JUDGE_TIMEOUT)", may_pass=True) from None
            except (httpx.HTTPError, OSError) as error:
                raise NoVerdict(type(error).__name__, str(error), may_pass=True) from error
        reply = self._reply(response)
        if (score := case.score(reply)) is None:
            raise NoVerdict("its reply ends in no readable grade", reply[-200:])
        return score

    async def _post(self, case: Case) -> httpx.Response:
        model = {"model": self._settings.judge_model} if self._settings.judge_model else {}
        body = {**model, "messages": case.messages(self._instructions), **self._sampling}
        is_local = self._url.host in ("localhost", "127.0.0.1", "::1")  # no proxy can reach it
        # A client for each request: a kept one would belong to one event loop, and nothing would close it.
        async with httpx.AsyncClient(verify=self._tls, timeout=None, trust_env=not is_local) as client:
            return await client.post(self._url, json=body, headers=self._headers)

    def _reply(self, response: httpx.Response) -> str:
        status = response.status_code
        if status in _REFUSALS and not self._has_answered:
            raise ConfigError(
                f"The judge at {self._place} refused omni_judge with HTTP {status}: {response.text!r:.300}. "
                f"Check {PREFIX}{_REFUSALS[status]}."
            )
        fixed = status in (400, 422) and "temperature" in response.text  # as with reasoning models
        if fixed and self._sampling:
            self._sampling = {}
            logger.error(f"The judge at {self._place} refuses temperature 0, so it grades at its own.")
        if not response.is_success:
            may_pass = fixed or status in (408, 429) or status >= 500
            raise NoVerdict(f"HTTP {status}", response.text, may_pass=may_pass, pause=_pause(response.headers))
        self._has_answered = True
        try:
            return str(response.json()["choices"][0]["message"]["content"] or "")
        except (ValueError, LookupError, TypeError):
            raise NoVerdict("its reply is not a chat completion", response.text) from None

    def _report(self, failure: NoVerdict) -> None:
        self._silent_since = self._silent_since or time.monotonic()
        if time.monotonic() - self._silent_since > (patience := self._settings.recovery_timeout):
            raise RewardError(
                f"The judge at {self._place} has given no verdict for {patience:g} s ({PREFIX}RECOVERY_TIMEOUT). "
                f"The latest cause: {failure}."
            ) from None
        self._missed[failure.cause] += 1
        if time.monotonic() >= self._quiet_until.get(failure.cause, 0):
            self._quiet_until[failure.cause] = time.monotonic() + _QUIET_SECONDS
            # An error, since ms-swift prints warnings from the first rank only.
            logger.error(
                f"omni_judge gives no score, since the judge at {self._place} gave no verdict: {failure}. "
                f"Completions unscored for this cause so far: {self._missed[failure.cause]}."
            )


def _pause(headers: httpx.Headers) -> float:
    """The seconds that the server asks for."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if (asked := headers.get(name, "")).replace(".", "", 1).isdecimal():
            return float(asked) * unit
    date = parsedate_tz(asked)
    return mktime_tz(date) - time.time() if date else 0


_judge_of = functools.lru_cache(maxsize=1)(Judge)


def _endpoint(settings: Settings) -> httpx.URL:
    remedy = "Set it to an OpenAI-compatible endpoint, up to /v1, such as http://localhost:8001/v1."
    if not settings.judge_url:
        raise ConfigError(f"omni_judge needs {PREFIX}JUDGE_URL. {remedy}")
    try:
        url = httpx.URL(settings.judge_url.strip())
    except httpx.InvalidURL as error:
        raise ConfigError(f"{PREFIX}JUDGE_URL is not a URL ({error}). {remedy}") from None
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise ConfigError(f"{PREFIX}JUDGE_URL is not an http:// or https:// address. {remedy}")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")


def _instructions(settings: Settings) -> str:
    if settings.judge_prompt is None:
        return INSTRUCTIONS
    remedy = "Name a UTF-8 file with the judge's instructions, or unset it for the built-in ones."
    try:
        text = settings.judge_prompt.expanduser().read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"{PREFIX}JUDGE_PROMPT={settings.judge_prompt} cannot be read ({error}). {remedy}") from None
    if not text:
        raise ConfigError(f"{PREFIX}JUDGE_PROMPT={settings.judge_prompt} is empty. {remedy}")
    return text
