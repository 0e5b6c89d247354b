#!/usr/bin/env bash
# From the project's folder, with its environment active:
#
#   sbatch launch/slurm.sbatch recipe.yaml [key.path=value ...]
#
# Five minutes before its time limit, and when it is preempted or cancelled, the job finishes its step and saves it.
# Requeued or submitted again, it resumes from there, on any number of hosts.
#SBATCH --job-name=vltrain
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=TERM@300
#SBATCH --open-mode=append
set -euo pipefail

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
export HOSTFILE="$PWD/.hostfile-$SLURM_JOB_ID" FIRST_HOST="${hosts[0]}" PORT=$((20000 + SLURM_JOB_ID % 10000))
export VLTRAIN_COMMAND="sbatch launch/slurm.sbatch$(printf ' %q' "$@")"  # what a stopped run says will resume it
trap 'rm -f "$HOSTFILE"' EXIT
trap : TERM  # the job would end with this shell
printf "%s slots=$SLURM_GPUS_ON_NODE\n" "${hosts[@]}" > "$HOSTFILE"

# Slurm starts this once on each host, and DeepSpeed's launcher starts a rank for each GPU. SIGTERM ends `deepspeed`,
# whereupon the ranks save. Slurm kills them when this task ends, so it waits until the last has closed its output.
task() {
    set -o pipefail
    trap 'kill %1' TERM
    deepspeed --hostfile "$HOSTFILE" --no_ssh --node_rank "$SLURM_NODEID" --master_addr "$FIRST_HOST" \
        --master_port "$PORT" launch/train.py "$@" | (trap '' TERM; exec cat) &
    wait %1
    local status=$?
    until wait; do :; done
    return $status
}
srun --kill-on-bad-exit=1 bash -c "$(declare -f task); task \"\$@\"" vltrain "$@" && exit
status=$?

# Slurm takes a preempted job that ends within its grace time for a failed one.
if [[ $status = 143 && $(scontrol show job "$SLURM_JOB_ID") =~ JobState=RUNNING.*PreemptTime=[0-9] ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
