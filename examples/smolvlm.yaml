# The released SmolVLM learns to label images, with LoRA and vLLM on the trainer's own device (colocate).
#   omni-grpo train examples/smolvlm.yaml --dataset rows.jsonl
# A row: {"messages": [{"role": "user", "content": "<image>Which way? ..."}], "images": ["a.png"], "solution": "left"}
# Meant for: one GPU of 16 GB.
# Run on: 2 CPU cores with the released weights, as `make demo-vision`. Never on a GPU.
ENV:
  IMAGE_LONGEST_EDGE: 512  # one tile of 64 tokens; the default, 2048, makes up to 17
rlhf_type: grpo
model: HuggingFaceTB/SmolVLM-256M-Instruct
use_hf: true
torch_dtype: bfloat16
external_plugins: [plugins/omni_grpo.py]
dataset: [rows.jsonl]
reward_funcs: [omni_label]

tuner_type: lora
lora_rank: 16
lora_alpha: 32
lora_dropout: 0.0  # so that the old-policy pass can be skipped

use_vllm: true
vllm_mode: colocate
vllm_enable_lora: true
vllm_gpu_memory_utilization: 0.3
vllm_max_model_len: 2048

num_generations: 8
per_device_train_batch_size: 32
gradient_accumulation_steps: 1
gradient_checkpointing: false
max_completion_length: 4
temperature: 1.0
beta: 0.0
learning_rate: 1.0e-4
lr_scheduler_type: constant
max_steps: 60
logging_steps: 1
save_steps: 20
output_dir: output/smolvlm
