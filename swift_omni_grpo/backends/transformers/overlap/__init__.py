"""On-policy overlap: a rollout's first groups are scored and trained on while the servers sample the rest."""
