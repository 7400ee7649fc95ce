"""Asks the judge of `omni_judge` through the `openai` client, and tells its transient errors from permanent ones."""

import ast
import asyncio
import contextlib
import functools
import json
import re
import time
from collections import Counter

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

    def __init__(self, url: httpx.URL, settings: Settings) -> None:
        is_local = url.host in ("localhost", "127.0.0.1", "::1")  # no proxy can reach it
        # A connection that was kept alive would belong to one event loop, and nothing would close it.
        super().__init__(timeout=None, limits=httpx.Limits(max_keepalive_connections=0), trust_env=not is_local)
        self._seconds = settings.judge_timeout
        if key := settings.judge_api_key and settings.judge_api_key.get_secret_value().strip():
            if not (key.isascii() and key.isprintable()):
                raise ConfigError(f"{PREFIX}JUDGE_API_KEY holds characters that no key has. Copy it again.")
            self.headers["Authorization"] = f"Bearer {key}"

    async def send(self, request: httpx.Request, **_: object) -> httpx.Response:
        # `openai` takes headers from the user's OPENAI_* variables, whose keys are not meant for the judge.
        request = self.build_request("POST", request.url, json=json.loads(request.content))
        try:  # httpx's own timeouts start again with each byte that arrives
            response = await asyncio.wait_for(super().send(request), self._seconds)
        except asyncio.TimeoutError:
            raise httpx.ReadTimeout(f"no reply within {self._seconds:g} s ({PREFIX}JUDGE_TIMEOUT)") from None
        response.headers["x-should-retry"] = str(_is_transient(response.status_code, response.text)).lower()
        return response


def _is_transient(status: int, body: str) -> bool:
    return status in (408, 409, 425, 500) or status > 501 or (status == 429 and not _NO_QUOTA.search(body))


class Judge:
    """A client that asks an OpenAI-compatible endpoint to grade answers."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._url, self._instructions = settings, _endpoint(settings), _instructions(settings)
        self._host = self._url.netloc.decode()  # without any credentials that the URL holds
        # Its annotation names only httpx2's client, but it takes httpx's too.
        self._client = openai.AsyncOpenAI(api_key="unused", http_client=_HttpClient(self._url, settings))  # type: ignore[arg-type]
        self._semaphore = functools.lru_cache(64)(lambda loop: asyncio.Semaphore(settings.judge_concurrency))
        self._fields = _fields(settings)
        self._defaults = [name for name in _DEFAULTS if name not in self._fields]
        self._ungraded: set[tuple[str, str]] = set()
        self._failing_since: float | None = None
        self._missed: Counter[str] = Counter()
        self._quiet_until: dict[str, float] = {}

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
                self._ungraded.add((case.question, case.reference))
            self._report(failure)
        else:
            self._ungraded.clear()
            self._failing_since = None
            return grade
        return None

    async def _ask(self, case: Case) -> float:
        async with self._semaphore(asyncio.get_running_loop()):
            defaults = self._defaults
            status, body = await self._send(case, defaults)
            if status in _ABOUT_CONTENT and await self._accepted_defaults() != defaults:
                status, body = await self._send(case, self._defaults)
        if status in _ABOUT_CONTENT:
            raise NoVerdict(f"HTTP {status}", body)
        try:
            choice = json.loads(body)["choices"][0]
            reply = str(choice["message"]["content"] or "")
        except (ValueError, LookupError, TypeError):
            raise NoVerdict("its reply is not a chat completion", body) from None
        if (score := case.score(reply)) is not None:
            return score
        if choice.get("finish_reason") == "length":
            raise NoVerdict(f"its reply was cut off before the grade ({PREFIX}JUDGE_MAX_TOKENS)")
        raise NoVerdict("its reply ends in no readable grade", redact(reply)[-200:])

    async def _accepted_defaults(self) -> list[str]:
        """Return the default fields that the judge accepts, and drop the others from later requests.

        It sends a harmless request, which tells a refusal of one answer from a refusal of all. The latter raises.
        """
        defaults = list(self._defaults)
        while (reply := await self._send(_PROBE, defaults))[0] in _ABOUT_CONTENT:
            if not defaults:
                raise self._refusal(*reply)
            defaults.remove(next((name for name in reversed(defaults) if name in reply[1]), defaults[-1]))
        for name in set(self._defaults) - set(defaults):
            logger.error(f"The judge at {self._host} refuses {name} {json.dumps(_DEFAULTS[name])}, so it uses its own.")
        self._defaults = [name for name in self._defaults if name in defaults]
        return self._defaults

    async def _send(self, case: Case, defaults: list[str]) -> tuple[int, str]:
        """Return the status and body of a success, or of a refusal that may concern the case alone. Others raise."""
        fields = {name: _DEFAULTS[name] for name in defaults} | self._fields
        request = {**fields, "messages": case.messages(self._instructions)}
        sent = {name: value for name, value in request.items() if value is not None}
        try:
            return 200, await self._client.post(str(self._url), body=sent, cast_to=str)
        except openai.APIConnectionError as error:
            raise NoVerdict(type(error.__cause__).__name__, str(error.__cause__), transient=True) from None
        except openai.APIStatusError as error:
            status, body = error.status_code, error.response.text
        if status in _ABOUT_CONTENT:
            return status, body
        if _is_transient(status, body):
            raise NoVerdict(f"HTTP {status}", body, transient=True)
        raise self._refusal(status, body)

    def _refusal(self, status: int, body: str) -> ConfigError:
        return ConfigError(
            f"The judge at {self._host} refused omni_judge with HTTP {status}: "
            f"{redact(body)!r:.300}. {_REMEDIES.get(status, _REQUEST)}"
        )

    def _report(self, failure: NoVerdict) -> None:
        """Log a missing verdict, or raise if the judge has given none for too many prompts or too long."""
        if len(self._ungraded) >= _MOST_UNGRADED:
            raise ConfigError(
                f"The judge at {self._host} replies, but has graded none of the last {_MOST_UNGRADED} prompts. "
                f"The latest cause: {failure}. {_REQUEST}"
            ) from None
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


judge_for = functools.lru_cache(maxsize=1)(Judge)  # a notebook may change the settings between runs


def _endpoint(settings: Settings) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):  # its text may quote a part of the password
        url = httpx.URL((settings.judge_url or "").strip())
        if url.scheme in ("http", "https") and url.host and (url.port or 0) <= 65535:
            return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")
    raise ConfigError(
        f"omni_judge needs {PREFIX}JUDGE_URL to be an http:// or https:// address. Set it to an OpenAI-compatible "
        "endpoint, up to /v1, such as http://localhost:8001/v1. Percent-encode any password in it."
    )


def _fields(settings: Settings) -> dict[str, object]:
    """Return the request's fields that the user has set. One that is None is not sent."""
    for parse in (json.loads, ast.literal_eval):  # ms-swift writes a recipe's mapping into the variable as Python
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            extra = parse(settings.judge_extra_body)
            if isinstance(extra, dict) and "messages" not in extra and not extra.get("stream"):
                return {"model": settings.judge_model or None, "max_tokens": settings.judge_max_tokens, **extra}
    raise ConfigError(
        f"{PREFIX}JUDGE_EXTRA_BODY must be a JSON object without messages and stream, "
        'such as {"reasoning_effort": "low"}.'
    )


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
