#!/usr/bin/env bash
# From the project's folder, with its environment active:
#
#   sbatch launch/slurm.sbatch recipe.yaml [key.path=value ...]
#
# A job that is preempted or submitted again resumes from its newest checkpoint, on any number of hosts.
#SBATCH --job-name=vltrain
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
export HOSTFILE="$PWD/.hostfile-$SLURM_JOB_ID" FIRST_HOST="${hosts[0]}" PORT=$((20000 + SLURM_JOB_ID % 10000))
trap 'rm -f "$HOSTFILE"' EXIT
printf "%s slots=$SLURM_GPUS_ON_NODE\n" "${hosts[@]}" > "$HOSTFILE"

# Slurm starts DeepSpeed's launcher once on each host, and that starts a rank for each GPU.
srun --kill-on-bad-exit=1 bash -c 'exec deepspeed --hostfile "$HOSTFILE" --no_ssh --node_rank "$SLURM_NODEID" \
    --master_addr "$FIRST_HOST" --master_port "$PORT" launch/train.py "$@"' vltrain "$@"
