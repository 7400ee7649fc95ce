"""`omni-grpo doctor`: what can be known about a recipe before any weight loads."""
