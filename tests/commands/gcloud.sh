#!/usr/bin/env bash
# Stands in for gcloud, and for sleep, python3, uv and python, by the name it is called under.
# The folder $CLOUD holds the state. Each of the two workers is a home folder in it, where remote
# commands really run. The accepted flags are among those that gcloud 588 defines.
set -euo pipefail

reject() { echo "$*" | tee -a "$CLOUD/rejected" >&2; exit 2; }
error() { echo "ERROR: $*" >&2; exit 1; }

# Uses up one of the failures that "break_next" has asked for.
is_broken() {
  local left=0
  if [[ -f $CLOUD/broken.$1 ]]; then read -r left <"$CLOUD/broken.$1"; fi
  ((left > 0)) && echo $((left - 1)) >"$CLOUD/broken.$1"
}

as_gcloud() {
  local command="$1 $2 $3 $4" verb=$4 allowed required='' word state=ABSENT initiator='' words=()
  local -A flags
  case ${command#compute tpus } in
    'queued-resources create')
      required='node-id= accelerator-type= runtime-version='
      allowed='spot reserved service-account= network= subnetwork= valid-until-duration=' ;;
    'queued-resources delete') allowed='force async' ;;
    'queued-resources list' | 'tpu-vm describe') allowed='format=' ;;
    'tpu-vm ssh') required='command=' allowed='worker= ssh-flag=' ;;
    'tpu-vm scp') allowed='worker= scp-flag= recurse' ;;
    *) reject "unknown command: $command" ;;
  esac
  required+=' zone= project='
  for word in "${@:5}"; do
    case $word in
      --*=*) flags[${word%%=*}=]=${word#*=} ;;
      -*) flags[$word]=1 ;;
      *) words+=("$word") ;;
    esac
  done
  for word in "${!flags[@]}"; do
    [[ " $required $allowed quiet " == *" ${word#--} "* ]] || reject "unknown flag: $word"
  done
  for word in $required; do [[ ${flags[--$word]:-} ]] || reject "missing flag: --$word"; done
  [[ $verb == list || ${words[-1]%:} == pod ]] || reject "unknown slice: ${words[*]}"

  local action=$verb
  if [[ $verb == ssh ]]; then
    [[ ${flags[--command=]} =~ bash\ tabloop-worker.sh\ ([a-z]+) ]] && action=${BASH_REMATCH[1]}
  fi
  echo "$action" >>"$CLOUD/calls"
  if is_broken "$action"; then error "the service is unavailable"; fi
  if [[ -f $CLOUD/state ]]; then read -r state initiator <"$CLOUD/state"; fi

  case $verb in
    create)
      [[ $state == ABSENT ]] || error ALREADY_EXISTS
      printf '%s\n' "$@" >"$CLOUD/created"
      mkdir -p "$CLOUD"/w{0,1}
      set_state "${GRANTED:-ACTIVE}" ;;
    delete)
      [[ ${flags[--quiet]:-} ]] || reject "delete would prompt"
      [[ $state != ACTIVE || ${flags[--force]:-} ]] || reject "the request still has a node"
      [[ ! $state =~ ABSENT|PROVISIONING|SUSPENDING ]] || error "cannot delete in state $state"
      power_off 0 1
      rm -rf "$CLOUD"/{state,node,w0,w1} ;;
    list)
      [[ ${flags[--format=]} == 'value(name.basename(),state.state,state.stateInitiator)' ]] ||
        reject "unknown format"
      printf 'pod-2\tACTIVE\t\n'
      [[ $state == ABSENT ]] || printf 'pod\t%s\t%s\n' "$state" "$initiator" ;;
    describe) if [[ -f $CLOUD/node ]]; then cat "$CLOUD/node"; else echo READY; fi ;;
    ssh | scp)
      [[ $state == ACTIVE && ! -f $CLOUD/node ]] || error "the node is not usable"
      local chosen=${flags[--worker=]:-0} worker status=0
      for worker in ${chosen/all/0 1}; do
        echo "SSH: Attempting to connect to worker $worker..." >&2
        if is_broken "$action.$worker"; then
          status=255
        elif [[ $verb == scp ]]; then
          cp "${words[@]:0:${#words[@]}-1}" "$CLOUD/w$worker"
        else
          on_worker "$worker" "${flags[--command=]}" || status=$?
          # gcloud runs a command again when its connection drops.
          if is_broken "$action.reply"; then on_worker "$worker" "${flags[--command=]}"; fi
        fi
      done
      exit "$status" ;;
  esac
}

on_worker() (cd "$CLOUD/w$1" && HOME=$PWD HOSTNAME=w$1 exec bash -c "$2")

as_python3() {
  [[ $* == "-m pip install "*" --target $HOME/tabloop/uv uv" ]] || reject "python3 $*"
  mkdir -p "$HOME/tabloop/uv/bin"
  ln -s "$0" "$HOME/tabloop/uv/bin/uv"
}

as_uv() {
  echo "$*" >>"$HOME/uv.calls"
  if [[ $1 == venv ]]; then
    mkdir -p "${*: -1}/bin"
    ln -sf "$0" "${*: -1}/bin/python"
  fi
}

# The job. It runs until it is signalled, or until "end" gives it an exit status.
as_python() {
  local status=99
  trap 'exit 75' TERM
  printf '%s\0' "$PWD" "$JAX_COMPILATION_CACHE_DIR" "$@" >"$HOME/arguments"
  echo "$HOSTNAME" >>"$CLOUD/jobs"
  printf 'step 1\rstep 2\n'
  exec 3<>"$CLOUD/$HOSTNAME.pipe"
  read -r -t 60 -u 3 status || true
  if [[ $status == power-off ]]; then kill -KILL $PPID $$; fi
  exit "$status"
}

# Time passes only here: each call runs the first line of $CLOUD/events, which stays until it
# succeeds. The functions below are for those lines.
as_sleep() {
  local events calls
  echo "sleep-$1" >>"$CLOUD/calls"
  mapfile -t calls <"$CLOUD/calls"
  if ((${#calls[@]} > 150)); then kill -KILL $PPID; fi
  mapfile -t events <"$CLOUD/events"
  if ((${#events[@]})) && eval "${events[0]}"; then
    printf '%s\n' "${events[@]:1}" >"$CLOUD/events"
  fi
}

set_state() { echo "$*" >"$CLOUD/state"; }
break_next() { echo "${2:-1}" >"$CLOUD/broken.$1"; }
is_up() { [[ -f $CLOUD/w$1/tabloop/job.lock ]] && ! flock -sn "$CLOUD/w$1/tabloop/job.lock" true; }
running() { is_up 0 && is_up 1 && : >"$CLOUD/w0.pipe" && : >"$CLOUD/w1.pipe"; }
await() { flock -s "$CLOUD/w$1/tabloop/job.lock" true; }
end() { is_up "$1" && echo "$2" >"$CLOUD/w$1.pipe" && await "$1"; }
end_all() { running && end 0 "$1" && end 1 "$1"; }
power_off() { for worker in "$@"; do end "$worker" power-off || true; done; }
as_event() { eval "$1"; }

"as_${0##*/}" "$@"
