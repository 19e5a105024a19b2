#!/usr/bin/env bash
# Copies this working tree to every worker and installs it there under Python 3.14.
# Run it again to ship your changes.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR
. "$(dirname "$0")/common.sh"

parse "" "$@"
need_no_job
trap remove_bundle EXIT
make_bundle
install_bundle
