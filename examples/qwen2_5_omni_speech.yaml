# Qwen2.5-Omni on speech recognition. For Chinese, add: --reward_funcs omni_cer
#   omni-grpo train examples/qwen2_5_omni_speech.yaml --dataset speech.jsonl
# A row: {"messages": [{"role": "user", "content": "<audio>Transcribe."}], "audios": ["a.wav"], "solution": "the words"}
# Meant for: two 80 GB GPUs; one serves and one trains.
# Run on: a miniature on a CPU, for one step. Never on a GPU or with released weights.
ENV:
  OMNI_GRPO_SERVER_DEVICES: "1"
  CUDA_VISIBLE_DEVICES: "0"
  NPROC_PER_NODE: 1
  ENABLE_AUDIO_OUTPUT: false
rlhf_type: grpo
model: Qwen/Qwen2.5-Omni-3B
torch_dtype: bfloat16
external_plugins: [plugins/omni_grpo.py]
dataset: [speech.jsonl]
system: You are a speech recognition model. Write only the words that you hear.
reward_funcs: [omni_wer]

tuner_type: lora
lora_dropout: 0.0  # so that the old-policy pass can be skipped
lora_rank: 16
lora_alpha: 32

use_vllm: true
vllm_mode: server
vllm_server_host: 127.0.0.1
vllm_server_port: 8000
vllm_max_model_len: 4096

num_generations: 8
per_device_train_batch_size: 8  # times the accumulation, a multiple of num_generations
gradient_accumulation_steps: 4
max_completion_length: 256
temperature: 1.0
beta: 0.001
learning_rate: 1.0e-5
num_train_epochs: 1
logging_steps: 1
save_steps: 50
output_dir: output/qwen2_5_omni_speech
