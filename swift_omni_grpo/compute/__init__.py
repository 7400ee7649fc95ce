"""Optimizations that compute each prompt once per group: tower reuse, the shared prefix and chunked log-probs.

The package needs only torch and transformers, so that any GPU machine can test it. It replaces none of their methods:
`backends/runner.py` puts these computations into a model's forward pass.
"""
