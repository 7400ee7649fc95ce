# qwen3_omni_audio.yaml for `megatron rlhf`, with full tuning. docs/megatron.md says what to install.
#   omni-grpo train examples/qwen3_omni_audio_megatron.yaml
# Meant for: one node of eight 80 GB GPUs, with 1 TB of memory for the offloaded optimizer.
# Run on: a CPU only, with a miniature on two ranks.
ENV:
  NPROC_PER_NODE: 8
  OMNI_GRPO_FORMAT_TAGS: answer
  ENABLE_AUDIO_OUTPUT: false
rlhf_type: grpo
model: Qwen/Qwen3-Omni-30B-A3B-Instruct
torch_dtype: bfloat16
external_plugins: [plugins/omni_grpo.py]
dataset: [audio.jsonl]
reward_funcs: [omni_choice, omni_format]
reward_weights: [1.0, 0.2]
importance_sampling_level: sequence

tuner_type: full
tensor_model_parallel_size: 4
expert_model_parallel_size: 8
sequence_parallel: true
recompute_granularity: full
recompute_method: uniform
recompute_num_layers: 1
optimizer_cpu_offload: true
use_precision_aware_optimizer: true

use_vllm: true
vllm_mode: colocate
vllm_tensor_parallel_size: 4  # 8 does not divide the audio tower's 20 heads
vllm_gpu_memory_utilization: 0.4
vllm_max_model_len: 4096
sleep_level: 2
offload_model: true
offload_optimizer: true

num_generations: 8
global_batch_size: 64
micro_batch_size: 4
max_completion_length: 256
temperature: 1.0
beta: 0.0
lr: 1.0e-6
num_train_epochs: 1
logging_steps: 1
save_steps: 50
output_dir: output/qwen3_omni_audio_megatron
