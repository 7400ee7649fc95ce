# Video questions with LoRA:  CUDA_VISIBLE_DEVICES=1 swift rlhf examples/train.yaml --dataset rows.jsonl
# A row: {"messages": [{"role": "user", "content": "<video>What barks? A. ..."}], "videos": ["a.mp4"], "solution": "B"}
# Meant for: one 80 GB GPU beside the server's.
# Run on: a miniature on a CPU, for one step. Never on a GPU or with released weights.
ENV:
  USE_AUDIO_IN_VIDEO: true
  FPS_MAX_FRAMES: 32
  VIDEO_MAX_TOKEN_NUM: 128
  ENABLE_AUDIO_OUTPUT: false
rlhf_type: grpo
model: Qwen/Qwen2.5-Omni-3B
external_plugins: [plugins/omni_grpo.py, examples/my_rewards.py]
reward_funcs: [omni_choice, concise]
reward_weights: [1.0, 0.1]
tuner_type: lora
lora_dropout: 0.0  # so that the old-policy pass can be skipped
use_vllm: true
vllm_mode: server
vllm_server_host: 127.0.0.1
vllm_server_port: 8000
num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
max_completion_length: 256
learning_rate: 1.0e-5
