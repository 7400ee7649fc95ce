"""The doctor: what can be known about a recipe before any weight loads."""

from swift_omni_grpo.checks.examine import doctor
from swift_omni_grpo.checks.findings import Diagnosis, Finding

__all__ = ["Diagnosis", "Finding", "doctor"]
