"""Asks the judge of `omni_judge` through the `openai` client, and tells its transient errors from permanent ones."""

import ast
import asyncio
import functools
import json
import re
import time
from collections import Counter
from typing import Any

import httpx
import openai

from swift_omni_grpo.errors import ConfigError, RewardError
from swift_omni_grpo.rewards.verdicts import INSTRUCTIONS, Case
from swift_omni_grpo.settings import PREFIX, Settings
from swift_omni_grpo.utils.secrets import redact
from swift_omni_grpo.utils.upstream import logger

_SHARE_OF_DEADLINE = 0.8  # the rows that were graded must come back before the reward's own deadline drops them all
_QUIET_SECONDS = 30
_MOST_UNGRADED = 16  # prompts in a row whose requests the judge answers, but with no verdict
_DEFAULTS = {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}  # for judges that take them
_ABOUT_CONTENT = (400, 403, 413, 422, 451)  # how a judge may refuse one overlong or filtered answer
_NO_QUOTA = re.compile(r"insufficient.?(quota|balance|credit|funds)|billing_(hard_limit|not_active)", re.I)
_PROBE = Case("What is 1 + 1?", "2", "2")
_KEY = f"Check {PREFIX}JUDGE_API_KEY."
_QUOTA = f"Add credit to its account, or change {PREFIX}JUDGE_API_KEY."
_REMEDIES = {401: _KEY, 402: _QUOTA, 403: _KEY, 429: _QUOTA}
_REQUEST = f"Check {PREFIX}JUDGE_URL, {PREFIX}JUDGE_MODEL, {PREFIX}JUDGE_MAX_TOKENS and {PREFIX}JUDGE_EXTRA_BODY."


class NoVerdict(Exception):
    """The judge gave no grade. `transient` says that it was unreachable or busy, rather than unable to grade."""

    def __init__(self, cause: str, detail: str = "", *, transient: bool = False) -> None:
        super().__init__(f"{cause}: {redact(detail)!r:.300}" if detail else cause)
        self.cause, self.transient = cause, transient


class _HttpClient(httpx.AsyncClient):
    """The HTTP client under `openai`'s retries. It bounds each attempt as a whole, and says which errors to retry."""

    async def send(self, request: httpx.Request, *, stream: bool = False, **options: Any) -> httpx.Response:
        try:  # httpx's own timeouts start again with each byte that arrives
            response = await asyncio.wait_for(super().send(request, **options), self.timeout.read)
        except asyncio.TimeoutError:
            raise httpx.ReadTimeout("The reply did not end in time.") from None
        response.headers["x-should-retry"] = str(_is_transient(response.status_code, response.text)).lower()
        return response


def _is_transient(status: int, reply: str) -> bool:
    return status in (408, 409, 425) or (status == 429 and not _NO_QUOTA.search(reply)) or status == 500 or status > 501


class Judge:
    """A client that asks an OpenAI-compatible endpoint to grade answers."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._url, self._instructions = settings, _endpoint(settings), _instructions(settings)
        self._host = self._url.netloc.decode()  # without any credentials that the URL holds
        self._key = settings.judge_api_key.get_secret_value().strip() if settings.judge_api_key else ""
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError(f"{PREFIX}JUDGE_API_KEY holds characters that no key has. Copy it again.")
        self._tls = httpx.create_ssl_context()  # slow to make, and bound to no event loop
        self._semaphore = functools.lru_cache(64)(lambda loop: asyncio.Semaphore(settings.judge_concurrency))
        self._fields = _fields(settings)
        self._defaults = {name: value for name, value in _DEFAULTS.items() if name not in self._fields}
        self._ungraded: set[tuple[str, str]] = set()
        self._failing_since: float | None = None
        self._missed: Counter[str] = Counter()
        self._quiet_until: dict[str, float] = {}

    @staticmethod
    def configured() -> "Judge":
        """Return the judge for the current settings, which a notebook may change between runs."""
        return _judge_of(Settings.load())

    async def grade(self, case: Case) -> float | None:
        """Return the case's grade from 0 to 1, or None if the judge gives no verdict in time."""
        # A batch's rows all start together, so a deadline for each, queueing included, is one for the batch.
        deadline = _SHARE_OF_DEADLINE * self._settings.reward_timeout
        try:
            grade = await asyncio.wait_for(self._ask(case), deadline)
        except asyncio.TimeoutError:
            self._report(NoVerdict(f"the batch was not graded within {deadline:g} s (see {PREFIX}REWARD_TIMEOUT)"))
        except NoVerdict as failure:
            if not failure.transient:
                self._count_ungraded(case, failure)
            self._report(failure)
        else:
            self._ungraded.clear()
            self._failing_since = None
            return grade
        return None

    async def _ask(self, case: Case) -> float:
        async with self._semaphore(asyncio.get_running_loop()):
            defaults = self._defaults
            response = await self._send(case, defaults)
            if response.status_code in _ABOUT_CONTENT:
                await self._require_service()
                if self._defaults != defaults:
                    response = await self._send(case, self._defaults)
        if response.status_code in _ABOUT_CONTENT:
            raise NoVerdict(f"HTTP {response.status_code}", response.text)
        try:
            choice = response.json()["choices"][0]
            reply = str(choice["message"]["content"] or "")
        except (ValueError, LookupError, TypeError):
            raise NoVerdict("its reply is not a chat completion", response.text) from None
        if (score := case.score(reply)) is not None:
            return score
        if choice.get("finish_reason") == "length":
            raise NoVerdict(f"its reply was cut off before the grade ({PREFIX}JUDGE_MAX_TOKENS)")
        raise NoVerdict("its reply ends in no readable grade", redact(reply)[-200:])

    async def _require_service(self) -> None:
        """Send a harmless request, to tell a refusal of one answer from a refusal of all, which raises.

        Default fields that the judge refuses are dropped from later requests.
        """
        defaults = self._defaults
        while (response := await self._send(_PROBE, defaults)).status_code in _ABOUT_CONTENT:
            if not defaults:
                raise self._refusal(response)
            refused = next((name for name in reversed(defaults) if name in response.text), next(reversed(defaults)))
            defaults = {name: value for name, value in defaults.items() if name != refused}
        for name in self._defaults.keys() - defaults.keys():
            logger.error(f"The judge at {self._host} refuses {name} {json.dumps(_DEFAULTS[name])}, so it uses its own.")
        self._defaults = {name: value for name, value in self._defaults.items() if name in defaults}

    async def _send(self, case: Case, defaults: dict[str, Any]) -> httpx.Response:
        """Return a success, or a refusal that may concern the case alone. Any other outcome raises."""
        url, seconds = str(self._url), self._settings.judge_timeout
        fields = {**defaults, **self._fields, "messages": case.messages(self._instructions)}
        body = {name: value for name, value in fields.items() if value is not None}
        is_local = self._url.host in ("localhost", "127.0.0.1", "::1")  # no proxy can reach it
        # A client for each request: a kept one would belong to one event loop, and nothing would close it.
        async with _HttpClient(verify=self._tls, timeout=seconds, trust_env=not is_local) as http:
            # Without a key of ours, the client would send the user's OPENAI_API_KEY to the judge.
            client = openai.AsyncOpenAI(base_url=url, api_key=self._key or "EMPTY", http_client=http)
            try:
                return await client.post(url, body=body, cast_to=httpx.Response)
            except openai.APITimeoutError:
                raise NoVerdict(f"no reply within {seconds:g} s ({PREFIX}JUDGE_TIMEOUT)", transient=True) from None
            except openai.APIConnectionError as error:
                raise NoVerdict(type(error.__cause__).__name__, str(error.__cause__), transient=True) from None
            except openai.APIStatusError as error:
                response = error.response
        if response.status_code in _ABOUT_CONTENT:
            return response
        if _is_transient(response.status_code, response.text):
            raise NoVerdict(f"HTTP {response.status_code}", response.text, transient=True)
        raise self._refusal(response)

    def _refusal(self, response: httpx.Response) -> ConfigError:
        return ConfigError(
            f"The judge at {self._host} refused omni_judge with HTTP {response.status_code}: "
            f"{redact(response.text)!r:.300}. {_REMEDIES.get(response.status_code, _REQUEST)}"
        )

    def _count_ungraded(self, case: Case, failure: NoVerdict) -> None:
        self._ungraded.add((case.question, case.reference))
        if len(self._ungraded) >= _MOST_UNGRADED:
            raise ConfigError(
                f"The judge at {self._host} replies, but has graded none of the last {_MOST_UNGRADED} prompts. "
                f"The latest cause: {failure}. {_REQUEST}"
            ) from None

    def _report(self, failure: NoVerdict) -> None:
        self._failing_since = self._failing_since or time.monotonic()
        if time.monotonic() - self._failing_since > (patience := self._settings.recovery_timeout):
            raise RewardError(
                f"The judge at {self._host} has given no verdict for {patience:g} s ({PREFIX}RECOVERY_TIMEOUT). "
                f"The latest cause: {failure}."
            ) from None
        self._missed[failure.cause] += 1
        if time.monotonic() >= self._quiet_until.get(failure.cause, 0):
            self._quiet_until[failure.cause] = time.monotonic() + _QUIET_SECONDS
            # An error, since ms-swift prints warnings from the first rank only.
            logger.error(
                f"omni_judge gives no score, since the judge at {self._host} gave no verdict: {failure}. "
                f"Completions unscored for this cause so far: {self._missed[failure.cause]}."
            )


_judge_of = functools.lru_cache(maxsize=1)(Judge)


def _endpoint(settings: Settings) -> httpx.URL:
    remedy = "Set it to an OpenAI-compatible endpoint, up to /v1, such as http://localhost:8001/v1."
    if not settings.judge_url:
        raise ConfigError(f"omni_judge needs {PREFIX}JUDGE_URL. {remedy}")
    try:
        url = httpx.URL(settings.judge_url.strip())
    except httpx.InvalidURL:  # its text may quote a part of the password
        raise ConfigError(f"{PREFIX}JUDGE_URL is not a URL. {remedy} Percent-encode any password in it.") from None
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise ConfigError(f"{PREFIX}JUDGE_URL is not an http:// or https:// address. {remedy}")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")


def _fields(settings: Settings) -> dict[str, Any]:
    """Return the request's fields that the user has set. One that is None is not sent."""
    try:
        extra = json.loads(settings.judge_extra_body)
    except ValueError:
        try:  # ms-swift writes a recipe's mapping into the variable as Python
            extra = ast.literal_eval(settings.judge_extra_body)
        except (ValueError, SyntaxError, TypeError):
            extra = None
    if not isinstance(extra, dict) or "messages" in extra or extra.get("stream"):
        raise ConfigError(
            f"{PREFIX}JUDGE_EXTRA_BODY must be a JSON object without messages and stream, "
            'such as {"reasoning_effort": "low"}.'
        )
    return {"model": settings.judge_model or None, "max_tokens": settings.judge_max_tokens, **extra}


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
