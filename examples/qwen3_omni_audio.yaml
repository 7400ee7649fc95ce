# Qwen3-Omni on audio questions, with vLLM on the trainer's own GPUs (colocate).
#   omni-grpo convert R1_AQA_FILE.jsonl --media-root FOLDER -o audio.jsonl
#   omni-grpo train examples/qwen3_omni_audio.yaml
# Meant for: one node of eight 80 GB GPUs.
# Run on: a miniature on a CPU, for one step. Never on a GPU or with released weights.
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

tuner_type: lora
lora_dropout: 0.0  # so that the old-policy pass can be skipped
lora_rank: 16
lora_alpha: 32
deepspeed: zero3
move_model_batches: 8  # a sync gathers an eighth of the layers at a time

use_vllm: true
vllm_mode: colocate
vllm_tensor_parallel_size: 4  # 8 does not divide the audio tower's 20 heads
vllm_gpu_memory_utilization: 0.4
vllm_max_model_len: 4096
sleep_level: 1

num_generations: 8
per_device_train_batch_size: 8  # times the accumulation, a multiple of num_generations
gradient_accumulation_steps: 1
max_completion_length: 256
temperature: 1.0
beta: 0.001
learning_rate: 1.0e-5
num_train_epochs: 1
logging_steps: 1
save_steps: 50
output_dir: output/qwen3_omni_audio
