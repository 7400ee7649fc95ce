"""A miniature model, a task it can learn, and the run that trains it."""
