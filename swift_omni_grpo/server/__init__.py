"""The rollout server (`swift rollout`): its HTTP process, its engine processes, its supervisor and vLLM's set-up."""
