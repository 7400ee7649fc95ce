"""What `omni-grpo eval` needs from ms-swift."""
