"""The `OMNI_GRPO_*` variables. A plugin cannot add flags to ms-swift, so a recipe's `ENV:` block carries these."""

import difflib
import functools
import os
import re
from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from swift_omni_grpo.errors import ConfigError

PREFIX = "OMNI_GRPO_"
# What each pod gets for a service whose name starts with omni-grpo.
_KUBERNETES = re.compile(r"\w+_((SERVICE_HOST|SERVICE_PORT\w*|PORT_\d+_(TCP|UDP|SCTP)\w*)=|PORT=(tcp|udp|sctp)://).*")
_MAY_HOLD_A_KEY = re.compile(r"[@?]|key|token\b|secret|passw|auth", re.I)


class Settings(BaseSettings):
    """All of the plugin's settings, with their defaults. docs/settings.md describes each."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, frozen=True, allow_inf_nan=False)

    processor_proxy: bool = True
    native_model_check: bool = True
    equal_inputs: bool = True
    token_check: bool = True
    media_check: bool = True
    remember_media: bool = True
    bar_placeholders: bool = True
    weight_receipts: bool = True
    partial_sync: bool = True
    unmerged_lora: bool = True
    drift_alarm: bool = True
    watchdog: bool = True
    media_engine: bool = True
    prefetch: bool = True
    overlap: bool = True
    tower_reuse: bool = True
    shared_prefix: bool = True
    completion_logits: bool = True
    skip_old_pass: bool = True
    skip_tied_groups: bool = True
    reward_guard: bool = True
    gradient_guard: bool = True
    signal_warnings: bool = True
    startup_checks: bool = True
    keep_samples: bool = True
    megatron_jit_checkpoint: bool = True
    routing_replay: bool = False

    video_backend: Literal["pyav", "decord"] | None = None
    decode_workers: PositiveInt | None = None
    cache_dir: Path | None = None
    cache_gb: NonNegativeFloat = 8
    max_media_gb: PositiveFloat = 20
    max_media_megapixels: PositiveFloat = 150
    max_media_seconds: PositiveFloat = 4 * 3600

    drift_limit: PositiveFloat | None = None
    drift_patience: NonNegativeInt = 3

    stall_timeout: PositiveFloat = 300
    sync_timeout: PositiveFloat = 300
    decode_timeout: PositiveFloat = 120
    reward_timeout: PositiveFloat = 120
    recovery_timeout: PositiveFloat = 1800
    watchdog_timeout: PositiveFloat | None = None
    save_timeout: PositiveFloat = 540

    max_recoveries: NonNegativeInt = 3
    max_restarts: NonNegativeInt = 5
    max_replaced: NonNegativeInt = 16
    max_quarantined: NonNegativeInt = 25
    max_reward_failures: NonNegativeInt = 3
    max_skipped_steps: NonNegativeInt = 5
    spike_factor: PositiveFloat = 100

    format_tags: str = "think,answer"
    judge_url: str | None = Field(default=None, repr=False)
    judge_model: str | None = None
    judge_api_key: SecretStr | None = None
    judge_prompt: Path | None = None
    judge_max_tokens: PositiveInt | None = None
    judge_extra_body: str = Field(default="{}", repr=False)
    judge_concurrency: PositiveInt = 16
    judge_timeout: PositiveFloat = 30

    tools: str | None = None
    tool_tokens: PositiveInt = 2048
    tool_timeout: PositiveFloat | None = None

    server_devices: str | None = None
    server_flags: str = Field(default="", repr=False)
    api_key: SecretStr | None = None

    @classmethod
    def load(cls) -> "Settings":
        """Read the settings from the environment. An unknown name or an invalid value raises ConfigError."""
        return cls._parse(tuple((name, os.environ[name]) for name in os.environ if name.upper().startswith(PREFIX)))

    @classmethod
    @functools.lru_cache(maxsize=8)  # a reward may ask for each completion, and parsing takes longer than scoring it
    def _parse(cls, variables: tuple[tuple[str, str], ...]) -> "Settings":
        known = [PREFIX + name.upper() for name in cls.model_fields]
        for name, value in variables:
            if name.upper() not in known and not _KUBERNETES.fullmatch(f"{name}={value}"):
                nearest = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)[0]
                raise ConfigError(f"{name} is not a setting of swift-omni-grpo. Did you mean {nearest}?")
        try:
            return cls()
        except ValidationError as error:
            problems = [f"{PREFIX}{str(e['loc'][0]).upper()}={e['input']!r}: {e['msg']}" for e in error.errors()]
            raise ConfigError("; ".join(problems) + ". Correct the value, or unset it for the default.") from None

    @property
    def watchdog_deadline(self) -> float:
        """Return the watchdog's timeout in seconds.

        By default it exceeds the stall timeout, so that the rollout's own deadline, which can recover, acts first.
        """
        return self.watchdog_timeout or max(1.5 * self.stall_timeout, self.stall_timeout + 15)

    @property
    def tool_deadline(self) -> float:
        """Return a tool's timeout in seconds. By default it ends before a server would take the wait for a stall."""
        return self.tool_timeout or min(60, self.stall_timeout / 2)

    def deadlines(self) -> dict[str, float]:
        """Return the timeouts that were set explicitly. A trainer sends them in each call to override the server's."""
        return self.model_dump(include={"stall_timeout", "sync_timeout", "decode_timeout"}, exclude_unset=True)

    def changed(self) -> dict[str, str]:
        """Return the settings that differ from their defaults, with secrets masked."""
        values = self.model_dump(exclude_defaults=True)
        for name, value in values.items():
            if not type(self).model_fields[name].repr and _MAY_HOLD_A_KEY.search(value):
                values[name] = SecretStr(value)
        return {PREFIX + name.upper(): str(value) for name, value in values.items()}
