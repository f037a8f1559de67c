"""Reproduces, without lockfuzz, the bugs that lockfuzz reports in current versions of published locks.

Each function in `BUGS` forces one interleaving by hand, and returns True if the bug occurs.
"""

import fcntl
import os
import select
import signal
import subprocess
import tempfile
from contextlib import suppress
from unittest import mock

import filelock
import flufl.lock
import pid
import redis
import redis_lock


def soft_file_lock_stays_stuck() -> bool:
    """Kills a holder between creating its lock file and writing it, and returns whether the lock then stays stuck."""
    if not (child := os.fork()):
        with mock.patch("os.write", lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
            filelock.SoftFileLock("soft.lock").acquire()
        os._exit(1)
    os.waitpid(child, 0)
    os.utime("soft.lock", (0, 0))  # This makes the lock file look decades old.
    try:
        filelock.SoftFileLock("soft.lock").acquire(timeout=3)
    except filelock.Timeout:
        return True
    return False


def pid_file_has_two_holders() -> bool:
    """Returns whether two processes hold a pid file after a badly timed release.

    The holder releases and exits after a contender has opened the file, but before the contender locks it.
    """
    (has_lock, tell_has_lock), (may_go, tell_may_go) = os.pipe(), os.pipe()
    if not (holder := os.fork()):
        with pid.PidFile("app", "."):
            os.write(tell_has_lock, b"x")
            os.read(may_go, 1)
        os._exit(0)
    os.read(has_lock, 1)

    def late_flock(*arguments: int, flock=fcntl.flock) -> None:
        os.write(tell_may_go, b"x")
        os.waitpid(holder, 0)
        flock(*arguments)

    contender = pid.PidFile("app", ".", register_atexit=False)
    with mock.patch("fcntl.flock", late_flock):
        contender.create()
    return newcomer_gets_pid_file("app")


def pid_file_has_two_holders_after_sigterm() -> bool:
    """Returns whether two processes hold a pid file after a badly timed SIGTERM.

    The holder is terminated halfway through its release, while a contender is checking whether the holder is alive.
    """
    has_unlocked, tell_has_unlocked = os.pipe()
    if not (holder := os.fork()):
        held = pid.PidFile("job", ".")
        held.create()
        try:
            with mock.patch(
                "os.path.isfile", lambda _: (os.write(tell_has_unlocked, b"x"), select.select([], [], [], 9))
            ):
                held.close()
        finally:
            held.close()  # The library's exit handler would make this second call.
            os._exit(0)
    os.read(has_unlocked, 1)

    def late_kill(*arguments: int, kill=os.kill) -> None:
        kill(holder, signal.SIGTERM)
        os.waitpid(holder, 0)
        kill(*arguments)

    contender = pid.PidFile("job", ".", register_atexit=False)
    with mock.patch("os.kill", late_kill):
        contender.create()
    return newcomer_gets_pid_file("job")


def newcomer_gets_pid_file(name: str) -> bool:
    if not (newcomer := os.fork()):
        try:
            pid.PidFile(name, ".").create()
        except pid.PidFileError:
            os._exit(1)
        os._exit(0)
    return os.waitpid(newcomer, 0)[1] == 0


def flufl_lock_has_two_holders() -> bool:
    """Returns whether two contenders both take over a dead holder's lock.

    One contender judges the lock stale. A rival takes the lock over before that contender removes the lock file.
    """
    if not (dead := os.fork()):
        flufl.lock.Lock("flufl.lock", lifetime=0).lock()
        os._exit(0)
    os.waitpid(dead, 0)
    # This dates the lock's expiry so far back that it is stale even with the library's allowance for clock skew.
    os.utime("flufl.lock", (0, 0))
    contender, rival = flufl.lock.Lock("flufl.lock", lifetime=60), flufl.lock.Lock("flufl.lock", lifetime=60)
    break_it, rival_won = contender._break, []

    def late_break() -> None:
        rival.lock(timeout=10)
        rival_won.append(rival.is_locked)
        break_it()

    with mock.patch.object(contender, "_break", late_break):
        contender.lock(timeout=10)
    return rival_won == [True] and contender.is_locked


def pid_file_release_raises() -> bool:
    """Returns whether a release raises when two holders of a pid file release at once.

    Each holder sees that the file exists, but only the first can remove it.
    """
    first, second = pid.PidFile("both", "."), pid.PidFile("both", ".")
    first.create()
    os.unlink(first.filename)  # Deleting the file gives two holders, as the race in `pid_file_has_two_holders` does.
    second.create()
    remove = os.remove

    def late_remove(path: str) -> None:
        with mock.patch("os.remove", remove):
            first.close()
        remove(path)

    with mock.patch("os.remove", late_remove):
        try:
            second.close()
        except FileNotFoundError:
            return True
    return False


def python_redis_lock_cannot_be_used_again() -> bool:
    """Returns whether a lock object whose key has expired once takes the key and then raises in its next acquire."""
    command = ["redis-server", "--port", "0", "--unixsocket", "redis.sock", "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server, mock.patch("threading.excepthook"):
        try:
            next(line for line in server.stdout if b"ready to accept" in line.lower())
            client = redis.Redis(unix_socket_path="redis.sock")
            lock = redis_lock.Lock(client, "jobs", expire=1, auto_renewal=True)
            lock.acquire()
            client.delete("lock:jobs")  # The key vanishes, as if its holder had been paused past the lease.
            lock._lock_renewal_thread.join()
            with suppress(redis_lock.NotAcquired):
                lock.release()
            lock.acquire()
        except redis_lock.AlreadyStarted:
            return bool(client.exists("lock:jobs"))
        finally:
            server.kill()
    return False


BUGS = (
    soft_file_lock_stays_stuck,
    pid_file_has_two_holders,
    pid_file_has_two_holders_after_sigterm,
    pid_file_release_raises,
    flufl_lock_has_two_holders,
    python_redis_lock_cannot_be_used_again,
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for bug in BUGS:
            print(f"{bug.__name__}: {bug()}")
