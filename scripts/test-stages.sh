# shellcheck shell=bash
# Shared by scripts/test and scripts/test-release: stages that are timed, overlap, and go on after one has failed.

failed=()

stage() {
    printf '\n== %s (at %d min %02d s)\n' "$1" $((SECONDS / 60)) $((SECONDS % 60))
}

# attempt TITLE COMMAND...: a stage whose failure does not keep the later ones from running.
attempt() {
    local status
    stage "$1"
    # Inside a condition, `set -e` would be off for the whole command.
    set +e
    (
        set -e
        "${@:2}"
    )
    status=$?
    set -e
    ((status == 0)) || failed+=("$1")
}

# in_background LOG COMMAND...: its process group is $!, and ends with this script.
in_background() {
    mkdir -p build
    set -m
    "${@:2}" >"build/$1" 2>&1 </dev/null &
    set +m
}

end_background() {
    local group
    for group in $(jobs -pr); do kill -- "-$group"; done
}
trap end_background EXIT

# finish TITLE LOG PROCESS: the stage that waits for what in_background started.
finish() {
    stage "$1"
    wait "$3" || failed+=("$1")
    cat "build/$2"
}

# run_ctest FOLDER OPTION...
run_ctest() {
    ctest --test-dir "$1" -j "$(nproc)" --output-on-failure --no-tests=error --timeout 1500 "${@:2}"
}

# conclude SKIPPED...: fails if any stage did.
conclude() {
    local part
    if ((${#failed[@]})); then stage "Failed"; else stage "Passed"; fi
    for part in "$@"; do say "skipped: $part"; done
    for part in "${failed[@]}"; do say "failed: $part"; done
    ((${#failed[@]} == 0))
}
