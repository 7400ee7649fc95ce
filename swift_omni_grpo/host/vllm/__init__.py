"""What runs inside vLLM, or hands it requests."""
