# A lockfuzz driver. It reads one call a line, and answers each with one line: yes, no, or error and a text.
# Put your own lock in acquire and release. Print anything else to standard error.
path=$1.lock
held=

# Its status is 0 once it has the lock, and 1 if the lock is busy.
acquire() {
    [ -z "$held" ] || return 1
    command exec 9>>"$path" || return 2
    flock --nonblock 9 && held=yes
}

release() {
    held=
    exec 9>&-
}

# The first line declares what the lock has, as in {"lease_seconds": 30, "calls": ["held"]}.
echo '{}'
while read -r call words; do
    "$call" $words
    status=$?
    case $status in
    0) echo yes ;;
    1) echo no ;;
    *) echo "error $call ended with status $status" ;;
    esac
done
