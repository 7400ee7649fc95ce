"""Runs the speech demo: a small Qwen2.5-Omni with Whisper's released encoder gets a brief `swift sft`, then GRPO."""

import sys
from pathlib import Path

from swift_omni_grpo.tools.demo import recipes, recordings
from swift_omni_grpo.tools.demo.stages import Demo, prepare
from swift_omni_grpo.utils.ports import free_port
from swift_omni_grpo.utils.processes import Child

FAMILY = "qwen2_5_omni"
SFT_STEPS, GRPO_STEPS = 50, 60
_GRPO_ONLY = ("rlhf_type", "reward_funcs", "num_generations", "max_completion_length", "temperature", "beta")


def run_speech_demo(folder: Path, source: Path | None, encoder: str, *, overwrite: bool) -> None:
    given = recordings.split(source) if source else None  # before an earlier demo's folder is emptied
    prepare(folder, [Path(encoder), *(file for part in given or () for file, _ in part)], overwrite=overwrite)
    SpeechDemo(folder, FAMILY).run_on(given, encoder)


class SpeechDemo(Demo):
    reward = "omni_label"

    def run_on(self, given: tuple[recordings.Recordings, recordings.Recordings] | None, encoder: str) -> None:
        folder, data = self._folder, self._folder / "data"
        self._console.print(
            f"Teaching a small model to name what is said, on the CPU. It has the encoder of {encoder} in "
            "Qwen2.5-Omni's classes, and a new language model. This shows the pipeline; it is no Qwen result."
        )
        data.mkdir()
        if given is None:
            self._say("Making spoken digits with espeak-ng")
        training, held_out = given or recordings.split(recordings.speak_digits(data / "digits"))
        labels = sorted({label for _, label in training})
        recordings.write_rows(data / "held_out.jsonl", held_out)

        self._say(f"Building the model, for {len(training)} recordings of {len(labels)} labels")
        command = [sys.executable, "-m", __name__, encoder, str(folder / "model"), *labels]
        with Child(command, log=folder / "logs" / "build.log") as build:  # with the user's own way to the hub
            self._finish("build", build)
        warm = self._warm_up(recordings.write_rows(data / "sft.jsonl", training, answered=True))

        self._say(f"Scoring {len(held_out)} held-out recordings, and starting GRPO")
        rows = recordings.write_rows(data / "train.jsonl", training)
        values = recipes.trainer(warm, FAMILY, rows, folder / "runs", free_port()) | {
            "add_version": True,
            "reward_funcs": [self.reward],
            "num_generations": 8,
            "per_device_train_batch_size": 128,
            "learning_rate": 3e-4,
            "lr_scheduler_type": "linear",
            "max_steps": GRPO_STEPS,
            "freeze_aligner": False,
        }
        recipe = self._write("train.yaml", recipes.with_server(values, free_port(), free_port()), "omni-grpo train")
        before, scores = self._train_and_score(recipe, warm)
        self._console.print(
            f"\nHeld-out accuracy: {before:.0%} before GRPO, {scores['whole']:.0%} after, {scores['muted']:.0%} muted "
            f"(chance is {1 / len(labels):.0%}).",
            style="bold",
        )
        self._console.print(f"Logs, result.json and recipes are in {folder}. Next:\n  omni-grpo report {folder}")

    def _warm_up(self, rows: Path) -> Path:
        self._say(f"Warming it up with {SFT_STEPS} steps of `swift sft`")
        output = self._folder / "sft"
        values = recipes.trainer(self._folder / "model", FAMILY, rows, output, free_port()) | {
            "per_device_train_batch_size": 16,
            "learning_rate": 1e-3,
            "max_steps": SFT_STEPS,
            "freeze_aligner": False,
            "save_only_model": True,
        }
        recipe = self._write("sft.yaml", {k: v for k, v in values.items() if k not in _GRPO_ONLY}, "swift sft")
        with self._start("sft", ["-m", "swift.cli.main", "sft", str(recipe)]) as child:
            self._finish("sft", child)
        return output / f"checkpoint-{SFT_STEPS}"


if __name__ == "__main__":  # in a child, so that transformers' messages go to a log
    from transformers import WhisperModel

    from swift_omni_grpo.tools.demo.miniature import END, build_miniature

    whisper, words = WhisperModel.from_pretrained(sys.argv[1]).encoder.float(), tuple(sys.argv[3:])
    build_miniature(FAMILY, Path(sys.argv[2]), favoured=(*words, END), audio_window=recordings.WINDOW, whisper=whisper)
