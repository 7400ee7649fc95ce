from swift_omni_grpo.cli import app

app(prog_name="omni-grpo")
