#!/bin/sh
# Runs a night, and prints only when something is wrong, so that cron mails only then:
#
#   MAILTO=team@example.com
#   17 2 * * * TRUESTEP=$HOME/venv/bin/truestep $HOME/cron.sh --target gpu --require-hardware
set -u
folder=${NIGHTLY_FOLDER:-$HOME/truestep-nightly}
mkdir -p "$folder" && cd "$folder" || exit 4

# Two nights at once would slow each other's benchmarks.
exec 9>lock
flock --nonblock 9 || { echo "truestep: the last night is still running"; exit 3; }

rm -f summary.md
"${TRUESTEP:-truestep}" nightly --markdown summary.md "$@" >night.log 2>&1 9>&-
status=$?
if [ "$status" -ne 0 ]; then
    cat summary.md 2>/dev/null || tail -n 20 night.log
    printf '\nreport: %s\nlog: %s\n' "$folder/truestep-history/report.html" "$folder/night.log"
fi
exit "$status"
