"""The only package that imports swift, vllm or deepspeed."""
