"""`swift rollout`: the HTTP process and its engine processes."""
