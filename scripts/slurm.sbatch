#!/usr/bin/env bash
# Runs any of the three scripts on any number of nodes, and brings it back after the time limit or pre-emption.
# Activate your Python environment, then submit from a folder that every node sees:
#
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=96 --mem=0 --time=24:00:00 \
#       scripts/slurm.sbatch main_pretrain.py --config pretrain_mae_vit_b_800ep --root /data/imagenet
#
#SBATCH --job-name=selfsight
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning must leave time for one step and one save.
#SBATCH --signal=B:USR1@300
set -u

if (($# == 0)); then
    echo "Name the script and its flags: sbatch scripts/slurm.sbatch main_pretrain.py --root IMAGES" >&2
    exit 2
fi
resumed=auto
[[ " $* " =~ \ --resume[\ =]([^\ ]+) ]] && resumed=${BASH_REMATCH[1]}
if [[ " $* " == *" --overwrite "* || ! ${resumed,,} =~ ^(auto|none)$ ]]; then
    echo "Every restart would repeat --overwrite or --resume FILE. Leave it out: the job continues the run folder's" \
        "checkpoint_last.pth, so copy the file there, or choose a new --output_dir." >&2
    exit 2
fi
if ((${SLURM_NTASKS_PER_NODE:-1} > 1)); then
    echo "This script needs one task on each node, in which torchrun starts a process for each GPU. Leave out" \
        "--ntasks-per-node, and give --cpus-per-task the cores of a whole node." >&2
    exit 2
fi

# One task of an array has the array's own job id, by which scontrol would requeue them all.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
((${SLURM_RESTART_COUNT:-0})) && echo "This is restart $SLURM_RESTART_COUNT of job $job."

# The training script saves and stops once this file exists, and then writes $stop_file.saved. That marker is empty
# if the run got no further than it was.
stop_file=$PWD/.selfsight-stop-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
cancelled=false
trap 'touch "$stop_file"' USR1
trap 'cancelled=true; touch "$stop_file"' TERM

if [[ -z ${SLURM_CPUS_PER_TASK:-}${SLURM_CPUS_PER_GPU:-} ]]; then
    echo "No --cpus-per-task was given, so a node may have one core to load images. Ask for about 12 for each GPU." >&2
fi
if [[ -z ${SLURM_MEM_PER_NODE:-}${SLURM_MEM_PER_CPU:-}${SLURM_MEM_PER_GPU:-} ]]; then
    echo "No --mem was given. If the site's default is small, loader workers will be killed; --mem=0 asks for all." >&2
fi
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-120} # so that only KillWait limits a save

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first_node" 2>/dev/null | grep -oP 'NodeAddr=\K\S+') # PrivateData=nodes hides it
torchrun_flags=(
    --nnodes="$SLURM_JOB_NUM_NODES"
    --master_addr="${MASTER_ADDR:-${address:-$first_node}}"
    --master_port="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
)
[[ $1 == *.py ]] || torchrun_flags+=(--no-python) # an installed command, such as selfsight-pretrain

# Each node reads its own number of GPUs.
srun --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
    bash -c 'exec torchrun --node_rank="$SLURM_NODEID" --nproc_per_node="${SLURM_GPUS_ON_NODE:-1}" "$@"' \
    torchrun "${torchrun_flags[@]}" "$@" --resume auto --stop_file "$stop_file" &
step=$!
while :; do # a trap interrupts wait
    wait "$step"
    status=$?
    kill -0 "$step" 2>/dev/null || break
done

# The status of a clean stop may be 0, 1 or 143, so only the marker tells it from a crash.
saved=false advanced=false warned=false stalled=false
[[ -e $stop_file.saved ]] && saved=true
[[ -s $stop_file.saved ]] && advanced=true
[[ -e $stop_file ]] && warned=true
[[ -e $stop_file.stalled ]] && stalled=true
rm -f "$stop_file" "$stop_file.saved" "$stop_file.stalled"
# The user has cancelled the job, or SLURM is requeueing it itself. While a step is ending, its TERM may be late.
[[ $(squeue --noheader --states=all --jobs="$job" --format=%T 2>/dev/null) =~ COMPLETING|CANCELLED ]] && cancelled=true

stalls=$PWD/.selfsight-stalls-$SLURM_JOB_ID # a line for each
idle_starts=$PWD/.selfsight-idle-$SLURM_JOB_ID # a line for each start in a row that got no further
$advanced && rm -f "$idle_starts"
requeue() {
    echo "$1 Requeueing job $job."
    scontrol requeue "$job"
    exit
}
give_up() {
    echo "$@" >&2
    status=1
}

if $cancelled; then
    $saved && echo "The run is saved, and a traceback from torchrun above only reports the signal. A pre-empted job" \
        "comes back by itself. After scancel, submit the same line to go on."
elif $stalled; then
    echo >>"$stalls"
    (($(wc -l <"$stalls") <= ${MAX_STALL_RESTARTS:-3})) && requeue "The run has stalled."
    give_up "The run has stalled $(wc -l <"$stalls") times, so it is not restarted. The log says what it waited for."
elif $advanced; then
    requeue "The run is saved."
elif $saved && $warned; then
    give_up "The time limit's warning came before any progress, and would do so again. Give a longer --time, or" \
        "a later warning, such as --signal=B:USR1@60."
elif $saved; then # pre-empted while it started, or stopped by srun because another node crashed
    echo >>"$idle_starts"
    (($(wc -l <"$idle_starts") < 3)) && requeue "The run was stopped before any progress."
    give_up "The run was stopped three times in a row before any progress, so it is not restarted. Look above for" \
        "an error on another node."
fi
rm -f "$stalls" "$idle_starts"
exit "$status"
