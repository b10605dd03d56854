#!/bin/bash
# WikiText-103 on two nodes of eight GPUs. Submit from the checkout: sbatch examples/train.sbatch
# Five minutes before the time limit every rank gets SIGUSR1; they save and exit with 75, and the
# job queues itself again and runs this same line. Flags after the script's name are passed on.
#SBATCH --job-name=lstm-lm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
MASTER_ADDR=$(scontrol show node "$first_node" | grep -oP 'NodeAddr=\K\S+')
export MASTER_ADDR

# A flag may be given only once, so each of these gives way to one after the script's name.
flags=("$@")
for flag in --config_file=lstm-wkt103-mixed --mode=train_eval --use_horovod=True --enable_logs \
  --logdir="runs/wkt103-$SLURM_JOB_ID" --continue_learning=auto; do
  [[ " $* " == *" ${flag%%=*}"[\ =]* ]] || flags+=("$flag")
done

# Slurm 22.05 to 23.02 does not pass --cpus-per-task on to srun. And where KillOnBadExit or WaitTime
# is set, the first rank to exit would have the others killed, and the status would not be 75.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 \
  .venv/bin/python run.py "${flags[@]}"
status=$?

if [ "$status" = 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
