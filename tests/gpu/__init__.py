"""Runs with torch, transformers and peft alone: python -m unittest discover -s tests/gpu -t .

On a GPU the tests use bf16 and its fused kernels. Elsewhere they use fp32, so `make test` keeps them in order.
"""
