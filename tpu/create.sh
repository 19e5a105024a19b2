#!/usr/bin/env bash
# Requests a slice and waits until it is ready. If the request exists, it only waits.
#
#   --accelerator-type=TYPE    Such as v5litepod-32. Required.
#   --runtime-version=VERSION  The image. There is a default for v4, v5e, v5p and v6e.
#   --spot                     Ask for Spot capacity. The default is on demand.
#   --create-flag=FLAG         One more flag for "queued-resources create". May be repeated.
#   --poll=SECONDS             The time between queries (30).
set -euo pipefail
# shellcheck source-path=SCRIPTDIR
. "$(dirname "$0")/common.sh"

parse "accelerator-type= runtime-version= spot create-flag= poll=" "$@"
need_hardware
if [[ $print ]]; then
  create_slice
  exit
fi

read_state || die "could not list the requests in $zone, so nothing was created"
report_billing_on_exit
if [[ $state == ABSENT ]]; then create_slice; else say "$name exists already, and is kept"; fi
while true; do
  if read_state; then
    if was_deleted; then die "someone deleted the slice"; fi
    case $state in
      ACTIVE) break ;;
      FAILED | SUSPENDING | SUSPENDED) explain_state; exit 1 ;;
      *) say "the request is $state" ;;
    esac
  fi
  sleep "$poll"
done
say "$name is ready"
