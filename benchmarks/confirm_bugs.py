"""Shows, without lockfuzz, the bugs that it reports in current versions of published locks."""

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
    """A holder dies between creating its marker and writing it."""
    if not (child := os.fork()):
        with mock.patch("os.write", lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
            filelock.SoftFileLock("soft.lock").acquire()
        os._exit(1)
    os.waitpid(child, 0)
    os.utime("soft.lock", (0, 0))  # decades later
    try:
        filelock.SoftFileLock("soft.lock").acquire(timeout=3)
    except filelock.Timeout:
        return True
    return False


def pid_file_has_two_holders() -> bool:
    """The holder releases and exits after a contender has opened the file, and before it locks it."""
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
    """The holder is terminated halfway through its release, while a contender is asking whether it lives."""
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
            held.close()  # as its exit handler does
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
    """A contender judges a dead holder's lock stale, and a rival takes it over before the contender removes it."""
    if not (dead := os.fork()):
        flufl.lock.Lock("flufl.lock", lifetime=0).lock()
        os._exit(0)
    os.waitpid(dead, 0)
    os.utime("flufl.lock", (0, 0))  # well past its end, and the allowance for clocks that differ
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
    """Two hold, as above, and both release: each sees the file, and only the first can remove it."""
    first, second = pid.PidFile("both", "."), pid.PidFile("both", ".")
    first.create()
    os.unlink(first.filename)  # stands for the race above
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
    """Its key runs out once. From then on an acquire takes the key, and raises."""
    command = ["redis-server", "--port", "0", "--unixsocket", "redis.sock", "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server, mock.patch("threading.excepthook"):
        try:
            next(line for line in server.stdout if b"ready to accept" in line.lower())
            client = redis.Redis(unix_socket_path="redis.sock")
            lock = redis_lock.Lock(client, "jobs", expire=1, auto_renewal=True)
            lock.acquire()
            client.delete("lock:jobs")  # as when its holder was stopped for longer than the lease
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
