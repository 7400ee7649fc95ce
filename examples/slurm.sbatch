#!/bin/bash
# Trains a recipe on a cluster that pre-empts. Each start goes on from the newest whole checkpoint.
#   sbatch --nodes 1 --gpus-per-node 8 examples/slurm.sbatch examples/qwen3_omni_video.yaml --dataset rows.jsonl
# Run with stand-ins for srun and scontrol, on a miniature. Never under Slurm itself.
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=TERM@600
#SBATCH --open-mode=append

if [ "$SLURM_NNODES" -gt 1 ]; then
  MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
  export MASTER_ADDR NNODES=$SLURM_NNODES
fi
trap : TERM  # the job lasts as long as this script, which must wait for the checkpoint
srun bash -c 'NODE_RANK=$SLURM_NODEID exec omni-grpo train --resume "$@"' train "$@"
status=$?
# 143: SIGTERM came. Slurm requeues a job that it pre-empts, but not one that reaches its time limit.
if [ $status -eq 143 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
