"""The checks that need ms-swift or vLLM: the doctor's child process, and those at start-up."""
