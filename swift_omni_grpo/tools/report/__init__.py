"""`omni-grpo report`: one HTML page on a run. Nothing here imports ms-swift."""
