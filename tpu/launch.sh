#!/usr/bin/env bash
# Starts the job on every worker and returns. The same command resumes it.
#
#   -- ARGUMENTS   For experiments.launch. They must include --workdir=gs://BUCKET/FOLDER.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR
. "$(dirname "$0")/common.sh"

parse "--" "$@"
need_workdir
need_no_job
if any_worker bare; then die "the project is not on every worker. Run install.sh"; fi
launch_job || die "some workers may not have started. Run stop.sh, then launch again"
