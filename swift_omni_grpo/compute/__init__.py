"""Computes each prompt once. Needs torch and transformers only, so that any GPU machine can test it."""
