# shellcheck shell=bash
# Shared by the scripts beside it. It keeps to what bash 3.2, the one in macOS, can run.
set -euo pipefail

script=${0##*/}
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
name='' zone='' project='' accelerator_type='' runtime_version='' spot='' print=''
poll=30 worker=all create_flags=() launcher=() workdir='' bundle='' state='' initiator='' workers=''

say() { printf '%s: %s\n' "$script" "$*" >&2; }
die() { say "$*"; exit 1; }
misuse() { say "$* (see --help)"; exit 2; }

# Prints its arguments as words that a POSIX shell reads back unchanged.
quote() {
  local word line='' escaped="'\\''"
  for word in "$@"; do
    case $word in
      '' | *[![:alnum:]_./:=@,+-]*) word=${word//\'/$escaped} word="'$word'" ;;
    esac
    line="$line $word"
  done
  printf '%s\n' "${line# }"
}

run() { if [[ $print ]]; then quote "$@"; else "$@" </dev/null; fi; }

# ---- Options

usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
  cat <<'END'

Every script takes:
  --name=NAME --zone=ZONE --project=PROJECT   The slice. All three are required.
  --print                                     Print the commands and run nothing.
  --help                                      Print this text.
END
}

# parse "OPTIONS" "$@" sets $some_option from --some-option. In OPTIONS, "word=" takes a value,
# "word" is a switch, and "--" accepts the launcher's arguments.
parse() {
  local known=" name= zone= project= print $1 " option value
  shift
  while (($#)); do
    option=${1%%=*}
    option=${option#--}
    if [[ $1 == --help || $1 == -h ]]; then
      usage
      exit 0
    elif [[ $1 == -- && $known == *" -- "* ]]; then
      shift
      launcher=("$@")
      break
    elif [[ $1 == --[a-z]* && $known == *" $option= "* ]]; then
      if [[ $1 == *=* ]]; then
        value=${1#*=}
      elif [[ ${2:--} == -* ]]; then
        value=''
      else
        value=$2
        shift
      fi
      [[ $value ]] || misuse "--$option needs a value"
    elif [[ $1 == --[a-z]* && $1 != *=* && $known == *" $option "* ]]; then
      value=1
    else
      misuse "unknown option $1"
    fi
    if [[ $option == create-flag ]]; then
      create_flags+=("$value")
    else
      printf -v "${option//-/_}" %s "$value"
    fi
    shift
  done
  [[ $name ]] || misuse "--name is required"
  [[ $zone ]] || misuse "--zone is required"
  [[ $project ]] || misuse "--project is required"
  [[ $name =~ ^[[:lower:]][[:lower:][:digit:]-]*$ ]] ||
    misuse "--name takes lower-case letters, digits and hyphens, and starts with a letter"
  need_count poll "$poll"
  [[ $print ]] || command -v gcloud >/dev/null || die "gcloud is not on the PATH"
  where=("--zone=$zone" "--project=$project")
  delete_command=(gcloud compute tpus queued-resources delete "$name" "${where[@]}" --force --quiet)
}

need_count() { [[ $2 =~ ^[1-9][0-9]*$ ]] || misuse "--$1 must be a whole number above 0, not $2"; }

need_hardware() {
  [[ $accelerator_type ]] || misuse "--accelerator-type is required"
  [[ -z $runtime_version ]] || return 0
  case $accelerator_type in
    v4-*) runtime_version=tpu-ubuntu2204-base ;;
    v5litepod-*) runtime_version=v2-alpha-tpuv5-lite ;;
    v5p-*) runtime_version=v2-alpha-tpuv5 ;;
    v6e-*) runtime_version=v2-alpha-tpuv6e ;;
    *) misuse "--runtime-version is required for $accelerator_type" ;;
  esac
}

# Sets $workdir, and $recipe, a checksum of the launcher's arguments.
need_workdir() {
  local word previous=''
  for word in ${launcher[@]+"${launcher[@]}"}; do
    if [[ $word == --workdir=* ]]; then workdir=${word#*=}; fi
    if [[ $previous == --workdir ]]; then workdir=$word; fi
    previous=$word
  done
  [[ $workdir =~ ^gs://[^/]+/[^/] ]] ||
    misuse "pass --workdir=gs://BUCKET/FOLDER after --, as a slice's disks are lost with it"
  recipe=$(quote "${launcher[@]}" | cksum)
  recipe=${recipe%% *}
}

# ---- The slice

# Sets $state, to ABSENT if there is no such request, and $initiator. Fails if the query does.
# It lists the requests because "describe" exits with 1 for a missing one and a network error alike.
read_state() {
  local rows request
  rows=$(gcloud compute tpus queued-resources list "${where[@]}" \
    '--format=value(name.basename(),state.state,state.stateInitiator)' </dev/null) || return 1
  while read -r request state initiator; do
    if [[ $request == "$name" ]]; then return 0; fi
  done <<<"$rows"
  state=ABSENT
}

# Whether a person, not a preemption, has taken the slice away.
was_deleted() { [[ $state == ABSENT || $state == DELETING || $state/$initiator == SUSP*/USER ]]; }

create_slice() {
  run gcloud compute tpus queued-resources create "$name" "${where[@]}" "--node-id=$name" \
    "--accelerator-type=$accelerator_type" "--runtime-version=$runtime_version" \
    ${spot:+--spot} ${create_flags[@]+"${create_flags[@]}"}
}

delete_slice() { run "${delete_command[@]}"; }

explain_state() {
  say "the request is $state. To see why:" \
    "$(quote gcloud compute tpus queued-resources describe "$name" "${where[@]}")"
}

report_billing() {
  local remedy
  remedy="To delete it: $(quote "${delete_command[@]}")"
  read_state || state=UNKNOWN
  case $state in
    ABSENT) say "no slice or request named $name is left in $zone" ;;
    ACTIVE) say "STILL BILLING: the slice $name. $remedy" ;;
    CREATING | ACCEPTED | WAITING_FOR_RESOURCES | PROVISIONING)
      say "STILL QUEUED: the request $name, which bills once it is granted. $remedy" ;;
    SUSPENDED | FAILED) say "the request $name is $state and has no slice to bill. $remedy" ;;
    *) say "MAY STILL BE BILLING: the slice $name, whose state is $state. $remedy" ;;
  esac
  if [[ $workdir ]]; then
    say "STILL BILLING: whatever is stored in the bucket. To delete it, checkpoints included:" \
      "$(quote gcloud storage rm --recursive "${workdir%/}/" "${workdir%/}-compile-cache/")"
  else
    say "files in a bucket bill until you delete them"
  fi
}

# Bash runs the EXIT trap on SIGTERM and SIGHUP too. Without the INT trap, the script would go on
# after a Ctrl-C that gcloud has caught.
report_billing_on_exit() {
  trap 'exit 130' INT
  trap 'remove_bundle; report_billing' EXIT
}

# ---- The workers

# The ssh options end a connection to a preempted worker, which would otherwise hang.
remote() {
  run gcloud compute tpus tpu-vm ssh "$name" "${where[@]}" "--worker=$worker" --quiet \
    --ssh-flag=-oConnectTimeout=20 --ssh-flag=-oServerAliveInterval=30 "--command=$1"
}

on_workers() { remote "bash tabloop-worker.sh $(quote "$@")"; }

# Sets $workers to lines of "HOST STATE JOB" (see worker.sh). Fails unless every worker answers.
read_workers() {
  local output bare="echo tabloop: \$HOSTNAME bare -" status='bash tabloop-worker.sh status'
  if output=$(remote "if [ -f tabloop-worker.sh ]; then $status; else $bare; fi" 2>&1); then
    workers=$(sed -n 's/^tabloop: //p' <<<"$output")
    if [[ $workers ]]; then return 0; fi
  fi
  printf '%s\n' "$output" >&2
  return 1
}

# Whether some worker, or every worker, is in a state that matches a regular expression.
any_worker() { local pattern=" ($1) "; [[ $workers =~ $pattern ]]; }
all_workers() { ! grep -Evq " ($1) " <<<"$workers"; }

need_no_job() {
  [[ -z $print ]] || return 0
  read_workers || die "could not reach every worker of $name"
  if any_worker 'running|stopping'; then die "a job is running on $name. End it with stop.sh"; fi
}

# Packs the working tree's tracked and unignored files into the temporary folder $bundle.
make_bundle() {
  local file
  if [[ $print ]]; then
    bundle=BUNDLE
    echo "# BUNDLE is a temporary folder with tpu/worker.sh and an archive of the working tree."
    return
  fi
  bundle=$(mktemp -d)
  cp "$root/tpu/worker.sh" "$bundle/tabloop-worker.sh"
  (
    cd "$root"
    git ls-files -z --cached --others --exclude-standard |
      while IFS= read -r -d '' file; do
        if [[ -f $file || -L $file ]]; then printf './%s\0' "$file"; fi
      done | COPYFILE_DISABLE=1 tar -czf "$bundle/tabloop-source.tar.gz" --null -T -
  ) || die "could not pack $root, which must be a git checkout"
}

remove_bundle() { if [[ $bundle && -z $print ]]; then rm -rf "$bundle"; fi; }

install_bundle() {
  run gcloud compute tpus tpu-vm scp "$bundle/tabloop-worker.sh" "$bundle/tabloop-source.tar.gz" \
    "$name:" "${where[@]}" --worker=all --quiet \
    --scp-flag=-oConnectTimeout=20 --scp-flag=-oServerAliveInterval=30 && on_workers install
}

launch_job() {
  on_workers start "$recipe.$(date +%s).$RANDOM" "${workdir%/}-compile-cache" "${launcher[@]}" \
    --distributed --platform=tpu --paused_status=75
}
