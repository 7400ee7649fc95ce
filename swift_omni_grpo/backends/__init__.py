"""One folder for each trainer: which of its methods calls which feature. Each implements backend.Backend."""
