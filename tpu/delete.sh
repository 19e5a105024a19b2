#!/usr/bin/env bash
# Deletes the slice and its request, even under a running job. The bucket is kept.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR
. "$(dirname "$0")/common.sh"

parse "" "$@"
if [[ -z $print ]]; then
  report_billing_on_exit
  if read_state && [[ $state == ABSENT ]]; then exit; fi
fi
delete_slice
