# This program is a lockfuzz driver, through which lockfuzz tests a lock written in the shell.
# Replace the bodies of acquire and release with your own lock.
#
# lockfuzz starts the driver once for each worker, and passes a path in a fresh folder as its argument. lockfuzz then
# writes one call per line to standard input, and the driver answers each call with one line on standard output:
#
#     acquire   Answer "yes" once the lock is held, or "no" if it is busy. The call may also wait for the lock.
#     release   Answer "yes" once the lock is released.
#
# A call that fails answers "error" and a message. Standard output is only for these answers, so print anything else
# to standard error. lockfuzz's docs/drivers.md describes the optional calls, such as "held" and "work".
path=$1.lock
held=

# Returns 0 once the lock is held, 1 if the lock is busy, and any other status for an error.
acquire() {
    [ -z "$held" ] || return 1
    command exec 9>>"$path" || return 2
    flock --nonblock 9 && held=yes
}

release() {
    held=
    exec 9>&-
}

# The first line of output is a JSON object that declares the lock's properties and any optional calls.
# An empty object declares nothing. A lease might print {"lease_seconds": 30, "calls": ["held"]}.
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
