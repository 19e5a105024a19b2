#!/usr/bin/env bash
# Pretrains on a SLURM cluster, one task per GPU, and requeues itself until the run has finished.
# Submit it from the checkout's root, with the project's environment active:
#
#   sbatch [SBATCH OPTIONS] tpu/slurm.sbatch -- --config=... --workdir=SHARED_FOLDER
#
#   --print        Print the commands and run nothing (use bash in place of sbatch).
#   --help         Print this text.
#   -- ARGUMENTS   For experiments.launch.

#SBATCH --job-name=tabloop
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

# sbatch runs a copy of this file from another folder, so it does not use common.sh.
set -euo pipefail

misuse() { echo "slurm.sbatch: $* (see --help)" >&2; exit 2; }

print='' workdir='' previous=''
while (($#)); do
  case $1 in
    --help | -h) sed -n '2,/^$/s/^# \{0,1\}//p' "$0"; exit ;;
    --print) print=1; shift ;;
    --) shift; break ;;
    *) misuse "unknown option $1. The launcher's arguments go after --" ;;
  esac
done
for word in "$@"; do
  if [[ $word == --workdir=* ]]; then workdir=${word#*=}; fi
  if [[ $previous == --workdir ]]; then workdir=$word; fi
  previous=$word
done
[[ $workdir ]] || misuse "pass --workdir=SHARED_FOLDER after --"

# 75 is not a failure, so --kill-on-bad-exit=0 and --wait=0 let the other tasks finish saving.
# Some versions of srun do not inherit --cpus-per-task.
launch=(
  env "JAX_COMPILATION_CACHE_DIR=${JAX_COMPILATION_CACHE_DIR:-${workdir%/}-compile-cache}"
  TQDM_MININTERVAL=30 PYTHONUNBUFFERED=1
  srun --kill-on-bad-exit=0 --wait=0 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"}
  python -m experiments.launch "$@"
  --distributed --platform=gpu "--devices=${SLURM_NTASKS:-NTASKS}" --paused_status=75
)
if [[ $print ]]; then
  printf '%q ' "${launch[@]}"
  printf '\n# If that exits with 75:\nscontrol requeue %q\n' "${SLURM_JOB_ID:-JOB_ID}"
  exit
fi
[[ ${SLURM_JOB_ID:-} && ${SLURM_NTASKS:-} ]] || misuse "submit this script with sbatch"
[[ -f experiments/launch.py ]] || misuse "submit this script from the checkout's root"

status=0
"${launch[@]}" || status=$?
if ((status == 75)); then exec scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
