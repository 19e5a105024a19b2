#!/usr/bin/env bash
# The half of the scripts that runs on each worker, where install.sh copies it.
# gcloud repeats a command whose connection dropped, so every action is safe to run twice.
set -euo pipefail

base=$HOME/tabloop
job=$base/job

fail() { echo "$HOSTNAME: $*" >&2; exit 1; }

# The job holds this lock while it lives. Unlike a pid, a lock cannot outlast a reboot.
is_running() { ! flock --shared --nonblock "$base/job.lock" true; }

do_install() {
  exec 8>"$base/install.lock"
  flock 8
  if is_running; then fail "a job is running"; fi
  rm -rf "$base/installed" "$base/source" "${job:?}"/*
  mkdir "$base/source"
  cd "$base/source"
  tar -xzf "$HOME/tabloop-source.tar.gz"
  local uv=$base/uv/bin/uv
  [[ -x $uv ]] || python3 -m pip install --quiet --upgrade --target "$base/uv" uv
  "$uv" venv --quiet --allow-existing --managed-python --python 3.14 "$base/venv"
  "$uv" pip install --quiet --python "$base/venv/bin/python" --editable '.[tpu]'
  touch "$base/installed"
  echo "$HOSTNAME: installed"
}

# start JOB CACHE ARGUMENTS...
do_start() {
  if [[ -f $job/id && $(<"$job/id") == "$1" ]]; then return; fi
  [[ -f $base/installed ]] || fail "the project is not installed"
  exec 9>"$base/job.lock"
  flock --wait 2 9 || fail "a job is running"
  rm -f "${job:?}"/*
  echo "$1" >"$job/id"
  shift
  setsid nohup bash "$0" run "$@" </dev/null >>"$base/log" 2>&1 &
  echo "$HOSTNAME: started"
}

# A shutdown ends this shell before it records a status, so a reboot reads as "lost".
do_run() {
  local cache=$1 status=0
  shift
  cd "$base/source"
  echo "--- $(date -u): experiments.launch $*"
  JAX_COMPILATION_CACHE_DIR=$cache TQDM_MININTERVAL=30 PYTHONUNBUFFERED=1 \
    "$base/venv/bin/python" -m experiments.launch "$@" &
  echo $! >"$job/pid"
  if [[ -f $job/stop ]]; then kill -TERM $! || true; fi # A stop that came before the pid.
  wait $! || status=$?
  echo "$status" >"$job/status"
  echo "--- $(date -u): exit status $status"
}

do_stop() {
  touch "$job/stop"
  if is_running && [[ -s $job/pid && ! -f $job/status ]]; then
    kill -TERM "$(<"$job/pid")" || true
  fi
}

do_status() {
  local state=bare id=-
  if is_running; then
    if [[ -f $job/stop ]]; then state=stopping; else state=running; fi
  elif [[ -f $job/stop ]]; then state=stopped
  elif [[ -s $job/status ]]; then state=exit-$(<"$job/status")
  elif [[ -f $job/id ]]; then state=lost
  elif [[ -f $base/installed ]]; then state=idle
  fi
  if [[ -s $job/id ]]; then id=$(<"$job/id"); fi
  echo "tabloop: $HOSTNAME $state $id"
}

# logs LINES [follow]. A progress bar redraws with carriage returns, which become lines here.
do_logs() {
  local size
  touch "$base/log"
  size=$(wc -c <"$base/log")
  {
    head -c "$size" "$base/log" | tr '\r' '\n' | tail -n "$1" | awk 1
    if [[ ${2:-} ]]; then tail -c "+$((size + 1))" -f "$base/log" | stdbuf -o0 tr '\r' '\n'; fi
  } | sed -u "s/^/[$HOSTNAME] /"
}

[[ -d $job ]] || mkdir -p "$job"
"do_$1" "${@:2}"
