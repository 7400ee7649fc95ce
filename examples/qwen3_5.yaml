# Qwen3.5 on questions about images or silent video, with vLLM on the trainer's own GPUs (colocate).
#   omni-grpo train examples/qwen3_5.yaml --dataset rows.jsonl
# A row: {"messages": [{"role": "user", "content": "<image>Which? A. ..."}], "images": ["a.jpg"], "solution": "B"}
# Meant for: two 80 GB GPUs.
# Run on: a miniature on a CPU, for one step. Never on a GPU or with released weights.
ENV:
  CUDA_VISIBLE_DEVICES: "0,1"
  NPROC_PER_NODE: 2
  IMAGE_MAX_TOKEN_NUM: 512
  FPS_MAX_FRAMES: 32
  VIDEO_MAX_TOKEN_NUM: 128
rlhf_type: grpo
model: Qwen/Qwen3.5-4B
template: qwen3_5  # ms-swift cannot tell it from a local folder
torch_dtype: bfloat16
external_plugins: [plugins/omni_grpo.py]
dataset: [rows.jsonl]
system: Give only the letter of your option, inside <answer> </answer> tags.
enable_thinking: false
reward_funcs: [omni_choice]

tuner_type: lora
lora_rank: 16
lora_alpha: 32

use_vllm: true
vllm_mode: colocate
vllm_gpu_memory_utilization: 0.4
vllm_max_model_len: 8192
sleep_level: 1

num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
max_completion_length: 256
temperature: 1.0
beta: 0.001
learning_rate: 1.0e-5
num_train_epochs: 1
logging_steps: 1
save_steps: 50
output_dir: output/qwen3_5
