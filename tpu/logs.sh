#!/usr/bin/env bash
# Follows the job's log. Each line starts with its worker's host name.
#
#   --worker=N    Only this worker. The default is all, as any of them may be JAX's process 0.
#   --last=N      How many earlier lines to show for each worker (40).
#   --no-follow   Show those lines and return.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR
. "$(dirname "$0")/common.sh"

last=40 no_follow=''
parse "worker= last= no-follow" "$@"
need_count last "$last"
[[ $worker =~ ^(all|[0-9]+)$ ]] || misuse "--worker must be a number or all, not $worker"
if [[ $no_follow ]]; then on_workers logs "$last"; else on_workers logs "$last" follow; fi
