# qwen3_omni_video.yaml on three nodes. Put your own addresses in MASTER_ADDR and vllm_server_host, then:
#   serving node:   omni-grpo serve examples/qwen3_omni_video_nodes.yaml
#   first trainer:  NODE_RANK=0 omni-grpo train examples/qwen3_omni_video_nodes.yaml
#   second trainer: NODE_RANK=1 omni-grpo train examples/qwen3_omni_video_nodes.yaml
# Every node must find the media under the same paths, and have the same OMNI_GRPO_API_KEY in its shell.
# Meant for: two nodes of eight 80 GB GPUs that train, and four such GPUs on a third that serves.
# Run on: a miniature on a CPU, for one step. Never on a GPU, on several machines or with released weights.
ENV:
  OMNI_GRPO_FORMAT_TAGS: answer  # the Instruct checkpoint does not think; Qwen3-Omni-30B-A3B-Thinking does
  OMNI_GRPO_SERVER_DEVICES: "0,1,2,3"  # of the node that has vllm_server_host
  NNODES: 2
  NPROC_PER_NODE: 8
  MASTER_ADDR: 192.0.2.2  # a placeholder: the first trainer's address
  MASTER_PORT: 29500
  USE_AUDIO_IN_VIDEO: true
  FPS_MAX_FRAMES: 32
  VIDEO_MAX_TOKEN_NUM: 128
  ENABLE_AUDIO_OUTPUT: false
rlhf_type: grpo
model: Qwen/Qwen3-Omni-30B-A3B-Instruct
torch_dtype: bfloat16
external_plugins: [plugins/omni_grpo.py]
dataset: [rows.jsonl]
system: Give only the letter of your option inside <answer> </answer> tags.
reward_funcs: [omni_choice, omni_format]
reward_weights: [1.0, 0.2]

tuner_type: lora
lora_dropout: 0.0  # so that the old-policy pass can be skipped
lora_rank: 16
lora_alpha: 32
deepspeed: zero3
move_model_batches: 8  # a sync gathers an eighth of the layers at a time

use_vllm: true
vllm_mode: server
vllm_server_host: 192.0.2.1  # a placeholder: the serving node's address
vllm_server_port: 8000
vllm_tensor_parallel_size: 4  # 8 does not divide the audio tower's 20 heads
vllm_max_model_len: 8192

num_generations: 8
per_device_train_batch_size: 8  # times the accumulation, a multiple of num_generations
gradient_accumulation_steps: 1
max_completion_length: 512
temperature: 1.0
beta: 0.001
learning_rate: 1.0e-5
num_train_epochs: 1
logging_steps: 1
save_steps: 50
output_dir: output/qwen3_omni_video_nodes  # on a disk that both training nodes share
