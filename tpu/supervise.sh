#!/usr/bin/env bash
# Creates a slice, installs, launches, and keeps the job going through preemptions until it
# finishes, fails or is stopped. If the job is running already, it attaches to it.
#
#   --accelerator-type=TYPE    Such as v5litepod-32. Required.
#   --runtime-version=VERSION  The image. There is a default for v4, v5e, v5p and v6e.
#   --spot                     Ask for Spot capacity. The default is on demand.
#   --create-flag=FLAG         One more flag for "queued-resources create". May be repeated.
#   --poll=SECONDS             The time between queries (30).
#   --grace=SECONDS            How long a failed job waits for news of a preemption (300).
#   --delete-when-done         Delete the slice when the job finishes, fails or is stopped.
#   -- ARGUMENTS               For experiments.launch, with --workdir=gs://BUCKET/FOLDER.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR
. "$(dirname "$0")/common.sh"

grace=300 delete_when_done=''
parse "accelerator-type= runtime-version= spot create-flag= poll= grace= delete-when-done --" "$@"
need_count grace "$grace"
need_hardware
need_workdir
if [[ $print ]]; then
  create_slice
  make_bundle
  install_bundle
  launch_job
  echo "# After a preemption, this, then all of the above${delete_when_done:+; also at the end}:"
  delete_slice
  exit
fi

requested=''  # The request was seen alive, so if it goes, someone else has deleted it.
attached=''   # The workers' records are about our job, not an earlier one.
suspect=''    # A worker has failed and the grace period has passed.
stopping=''   # stop.sh has been run.
failures=0 last_note=''

note() {
  if [[ $* != "$last_note" ]]; then say "$(date '+%F %T') $*"; fi
  last_note=$*
}

finish() {
  note "$2"
  if [[ $delete_when_done ]]; then delete_slice || delete_slice || exit 1; fi
  exit "$1"
}

# attempt WHAT COMMAND. A failed command is tried again at the next poll, five times in all.
attempt() {
  note "trying to $1"
  if "$2"; then
    failures=0
  else
    failures=$((failures + 1))
    ((failures < 5)) || finish 1 "could not $1 in $failures attempts"
    return 1
  fi
}

replace_slice() {
  [[ -z $stopping ]] || finish 0 "the job was stopped, and the slice has been preempted"
  note "the slice was preempted: deleting it"
  requested='' attached='' suspect='' failures=0
  delete_slice || true
}

node_is_gone() {
  local node
  node=$(gcloud compute tpus tpu-vm describe "$name" "${where[@]}" '--format=value(state)' \
    </dev/null) && [[ $node == PREEMPTED || $node == TERMINATED ]]
}

# Whether a worker rebooted, or the last launch reached only some. The others then fail blamelessly.
was_interrupted() {
  any_worker 'lost|idle|bare' || (($(cut -d' ' -f3 <<<"$workers" | sort -u | wc -l) > 1))
}

tend_job() {
  if [[ -z $attached ]] && any_worker 'running|stopping'; then
    grep -Eq " (running|stopping) ${recipe}[.]" <<<"$workers" ||
      die "the job on $name has other arguments. Pass the same ones, or end it with stop.sh"
    note "attached to the running job"
    attached=1
  fi

  if [[ -z $attached ]]; then
    if attempt "install the project" install_bundle; then attached=1; fi
  elif any_worker 'stopping|stopped'; then
    stopping=1
    any_worker 'running|stopping' || finish 0 "the job was stopped"
  elif all_workers exit-0; then
    finish 0 "the job finished"
  elif ! all_workers 'running|exit-0|exit-75' && ! was_interrupted; then
    if [[ $suspect ]]; then
      on_workers logs 40 >&2 || true
      finish 1 "the job failed:"$'\n'"$(cut -d' ' -f1,2 <<<"$workers")"
    fi
    note "a worker failed: waiting $grace s to see whether the slice is being preempted"
    sleep "$grace"
    suspect=1
  elif any_worker running; then
    note "the job is running"
  elif any_worker bare; then
    attached=''
  else
    suspect=''
    attempt "launch the job" launch_job || true
  fi
}

tend_slice() {
  if [[ $requested ]] && was_deleted; then die "someone deleted the slice, so it stays deleted"; fi
  case $state in
    ABSENT) if attempt "create the slice" create_slice; then requested=1; fi ;;
    FAILED) explain_state; exit 1 ;;
    SUSPENDING) note "the slice is being taken away" ;;
    SUSPENDED) replace_slice ;;
    DELETING) note "the request is being deleted" ;;
    ACTIVE)
      requested=1
      if read_workers; then
        tend_job
      elif node_is_gone; then
        replace_slice
      else
        note "could not reach every worker: trying again"
      fi
      ;;
    *) requested=1; note "the request is $state" ;;
  esac
}

report_billing_on_exit
make_bundle # Once, so that later edits to the working tree do not reach a recreated slice.
while true; do
  if read_state; then tend_slice; else note "could not query the request: trying again"; fi
  sleep "$poll"
done
