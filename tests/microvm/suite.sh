#!/bin/sh
# The whole suite, as two runs at once: a microVM keeps only one CPU busy, and each run needs one snapshot.
# These files use a Docker image's, and the others that of the host's environment.
apart="tests/microvm/test_cgroup_v2.py tests/microvm/test_images.py tests/microvm/test_vmm.py"
run() { pytest -p no:cacheprovider --timeout 900 -m "not slow" --durations 5 "$@"; }

output=$(mktemp)
run "$@" $apart > "$output" 2>&1 &
run "$@" tests/contract tests/microvm $(printf -- '--ignore=%s ' $apart)
first=$?
wait $!
second=$?
cat "$output"
rm "$output"
[ $first = 0 ] && [ $second = 0 ]
