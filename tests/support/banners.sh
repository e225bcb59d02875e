#!/bin/sh
# A site's wrapper around its launcher: banners on both streams, before and after, and no exec.
echo '*** Welcome to the pod {"result": 7} ***'
printf '\033[1mPlease be kind to the \377 queue\033[0m\n' >&2
"$@"
status=$?
echo 'Thank you for computing with us'
echo 'Your account has 12 hours left' >&2
exit $status
