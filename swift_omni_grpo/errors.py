"""The plugin's exceptions. Each message says what happened, where, and what to do next."""


class OmniGRPOError(Exception):
    """Base of every error that the plugin raises."""


class ConfigError(OmniGRPOError):
    """A setting or a recipe cannot work."""


class UpstreamError(OmniGRPOError):
    """The installed ms-swift, vLLM or transformers lacks something that the plugin needs."""


class DataError(OmniGRPOError):
    """A row cannot be used."""


class ParityError(OmniGRPOError):
    """The rollout did not come from the policy."""


class SyncError(ParityError):
    """Weights arrived damaged, or were not loaded. Sending them again would not help."""


class ServerFault(OmniGRPOError):
    """The server, or the connection to it, failed. A restart or a reconnection may fix it."""


class DeadlineExceeded(ServerFault):
    """A wait ran past its deadline."""


class RecoveryFailed(OmniGRPOError):
    """The server did not come back, or keeps failing."""


class MediaError(DataError):
    """A file cannot be read."""

    def __init__(self, file: str, reason: str) -> None:
        super().__init__(file, reason)
        self.file, self.reason = file, reason

    @property
    def timed_out(self) -> bool:
        return "OMNI_GRPO_DECODE_TIMEOUT" in self.reason

    def __str__(self) -> str:
        return f"{self.file}: {self.reason}"


class OverlongAudio(DataError):
    """A row's audio is longer than the window of the model's feature extractor."""


class RewardError(OmniGRPOError):
    """A reward keeps raising, or keeps running past its deadline."""


class ToolError(Exception):
    """A tool refuses the model's call. The message goes to the model, so that it can try again."""


class GradientError(OmniGRPOError):
    """Too many consecutive optimizer steps had to be skipped."""


class Preempted(OmniGRPOError):
    """The run was ended by SIGTERM, which a job scheduler sends to pre-empt it."""
