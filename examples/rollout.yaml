# The server for train.yaml:  CUDA_VISIBLE_DEVICES=0 omni-grpo serve examples/rollout.yaml
# Meant for: one 80 GB GPU.
# Run on: nothing as it stands; the same kind of server runs a miniature on a CPU. Never on a GPU.
ENV:  # the same media settings as in train.yaml
  USE_AUDIO_IN_VIDEO: true
  FPS_MAX_FRAMES: 32
  VIDEO_MAX_TOKEN_NUM: 128
  ENABLE_AUDIO_OUTPUT: false
model: Qwen/Qwen2.5-Omni-3B
external_plugins: [plugins/omni_grpo.py]
host: 127.0.0.1
port: 8000
vllm_max_model_len: 8192
vllm_enable_lora: true  # train.yaml's adapter is then served unmerged
