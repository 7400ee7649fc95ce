"""The backend for `swift rlhf`'s GRPO trainer. Start reading at step.py."""

# What the plugin overrides. Were one renamed, its guard would silently never run.
OVERRIDDEN = (
    "training_step", "_generate_and_score_completions", "_generate_completions", "_move_model_to_vllm",
    "_engine_infer", "_compute_rewards_per_func", "_get_per_token_logps_and_entropies",
    "_prepare_vllm", "get_batch_samples", "_dynamic_sampling", "_infer_single_or_multi_turn",
    "_rollout", "_server_rollout", "resample_encode_failed_inputs", "_save_checkpoint", "sample_cls",
    "_load_state_dict_to_vllm", "_collect_state_dict_for_vllm", "old_policy", "_colocate_multi_turn_infer",
    "_compute_teacher_logps", "_prepare_batch_inputs", "_postprocess_rollout_outputs",
)  # fmt: skip
