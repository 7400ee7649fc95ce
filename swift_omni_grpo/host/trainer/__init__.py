"""`swift rlhf`: the trainer subclass and its collaborators."""
