"""The backend for `megatron rlhf`'s GRPO trainer. Start reading at step.py."""

# What the plugin overrides. Were one renamed, its guard would silently never run.
OVERRIDDEN = (
    "train_step", "_generate_and_score_completions", "_generate_completions", "_move_model_to_vllm",
    "_colocate_rollout", "_server_rollout", "_rollout_requests", "_score_completions", "_maybe_compute_logps",
    "compute_per_token_logps", "_compute_advantages", "forward_step", "loss_func", "_init_rollout_engine",
    "_create_dataloader", "get_local_rollout_batch", "resample_encode_failed_inputs", "merge_lora_adapters",
    "unmerge_lora_adapters", "save_checkpoint", "on_log", "sample_cls", "_load_checkpoint", "_dynamic_sampling",
    "_postprocess_rollout_outputs", "_build_rollout_buffer", "_replace_data_iterator", "_compute_teacher_logps",
    "_log_completions_from_samples", "_load_teacher_model",
)  # fmt: skip
