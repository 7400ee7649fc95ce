"""What OmniGRPOTrainer overrides. Were one renamed, its guard would silently never run."""

OVERRIDDEN = (
    "_prepare_vllm", "_move_model_to_vllm", "_load_state_dict_to_vllm", "_generate_completions", "_fast_infer",
    "_infer_single_or_multi_turn", "_server_rollout", "_rollout", "_engine_infer", "resample_encode_failed_inputs",
    "_prepare_batch_inputs", "split_by_mini_batches", "_get_per_token_logps_and_entropies",
    "_compute_rewards_per_func", "_save_checkpoint", "_rollout_samples", "_log_rollout", "sample_cls",
    "_postprocess_batch", "_collect_state_dict_for_vllm", "training_step",
    "_get_per_token_logps_and_entropies_single", "_get_logps_via_local_forward", "old_policy",
)  # fmt: skip
