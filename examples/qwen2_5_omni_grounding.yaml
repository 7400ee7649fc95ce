# Qwen2.5-Omni on temporal grounding, with Time-R1's data and reward. omni_temporal_iou is the plain IoU.
#   omni-grpo convert TIME_R1_FILE.json --media-root FOLDER -o grounding.jsonl
#   omni-grpo train examples/qwen2_5_omni_grounding.yaml
# Meant for: four 80 GB GPUs; one serves and three train.
# Run on: a miniature on a CPU, for one step. Never on a GPU or with released weights.
ENV:
  OMNI_GRPO_SERVER_DEVICES: "3"
  CUDA_VISIBLE_DEVICES: "0,1,2"
  NPROC_PER_NODE: 3
  USE_AUDIO_IN_VIDEO: true
  FPS_MAX_FRAMES: 64
  VIDEO_MAX_TOKEN_NUM: 128
  ENABLE_AUDIO_OUTPUT: false
rlhf_type: grpo
model: Qwen/Qwen2.5-Omni-7B
torch_dtype: bfloat16
external_plugins: [plugins/omni_grpo.py]
dataset: [grounding.jsonl]
reward_funcs: [omni_temporal_iou_r1, omni_format]
reward_weights: [1.0, 0.2]

tuner_type: lora
lora_dropout: 0.0  # so that the old-policy pass can be skipped
lora_rank: 16
lora_alpha: 32

use_vllm: true
vllm_mode: server
vllm_server_host: 127.0.0.1
vllm_server_port: 8000
vllm_max_model_len: 16384

num_generations: 8
per_device_train_batch_size: 8  # times the accumulation, a multiple of num_generations
gradient_accumulation_steps: 2
max_completion_length: 256
temperature: 1.0
beta: 0.001
learning_rate: 1.0e-5
num_train_epochs: 1
logging_steps: 1
save_steps: 50
output_dir: output/qwen2_5_omni_grounding
