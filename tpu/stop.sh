#!/usr/bin/env bash
# Sends the job SIGTERM and waits until it has saved and exited. This ends its supervisor too.
# The slice is kept.
#
#   --poll=SECONDS   The time between queries (10).
set -euo pipefail
# shellcheck source-path=SCRIPTDIR
. "$(dirname "$0")/common.sh"

poll=10
parse "poll=" "$@"
if [[ $print ]]; then
  on_workers stop
  exit
fi

report_billing_on_exit
on_workers stop || die "could not signal every worker of $name"
until read_workers && ! any_worker 'running|stopping'; do
  say "waiting for the job to save and exit"
  sleep "$poll"
done
say "no job is running"
