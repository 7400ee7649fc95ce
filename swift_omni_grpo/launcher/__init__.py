"""`omni-grpo train`: one recipe in, the doctor, the server and the trainer as child processes, a result out."""

from swift_omni_grpo.launcher.progress import Result
from swift_omni_grpo.launcher.run import train

__all__ = ["Result", "train"]
