"""This program is a driver for the tests. `python driver.py NAME PATH` serves the lock class NAME on PATH.

lockfuzz treats the program as it would treat a driver in any other language.
"""

import fcntl
import os
import sys
import time


def read(path):
    try:
        with open(path) as file:
            return file.read()
    except FileNotFoundError:
        return ""


def write(path, text):
    with open(f"{path}.{os.getpid()}", "w") as file:
        file.write(text)
    os.rename(f"{path}.{os.getpid()}", path)


class Flock:
    first_line = "{}"

    def __init__(self, path):
        self.path, self.holds = path, []

    def acquire(self, mode=fcntl.LOCK_EX):
        descriptor = os.open(self.path + ".lock", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return False
        self.holds.append(descriptor)
        return True

    def release(self):
        os.close(self.holds.pop())


class Waits(Flock):
    def acquire(self):
        self.holds.append(os.open(self.path + ".lock", os.O_RDWR | os.O_CREAT))
        fcntl.flock(self.holds[-1], fcntl.LOCK_EX)


class Leaks(Flock):
    def acquire(self):
        os.open(self.path + ".lock", os.O_RDWR | os.O_CREAT)
        return super().acquire()


class ForgetsItsCount(Flock):
    first_line = '{"reentrant": true}'

    def acquire(self):
        return bool(self.holds) or super().acquire()

    def release(self):
        if self.holds:
            super().release()


class LeavesAChild(Flock):
    """This lock forks a child that shares the flock, and so keeps the lock held after the holder is killed."""

    def acquire(self):
        if not super().acquire():
            return False
        if not (child := os.fork()):
            time.sleep(10**6)
        self.child = child
        return True

    def release(self):
        os.kill(self.child, 9)
        os.waitpid(self.child, 0)
        super().release()


class Shared(Flock):
    first_line = '{"calls": ["acquire_shared"]}'

    def acquire_shared(self):
        return self.acquire(fcntl.LOCK_SH)


class ReadersTakeNothing(Flock):
    first_line = '{"calls": ["acquire_shared", "release_shared"]}'

    def acquire_shared(self):
        pass

    def release_shared(self):
        pass


class Counter(Flock):
    first_line = '{"calls": ["prepare", "work", "verify"]}'

    def prepare(self):
        write(self.path, "100")

    def work(self):
        write(self.path, str(int(read(self.path)) + 1))

    def verify(self, done, begun):
        return int(done) <= int(read(self.path)) - 100 <= int(begun) or "no an update was lost"


class CachesItsCounter(Counter):
    count = 0

    def work(self):
        self.count = (self.count or int(read(self.path))) + 1
        write(self.path, str(self.count))


class Lease(Flock):
    """This lease keeps the holder's PID and the end time in a file. A flock guards each change of that file."""

    first_line = '{"lease_seconds": 30, "calls": ["held"]}'

    def change(self, is_allowed, seconds):
        guard = os.open(self.path + ".guard", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(guard, fcntl.LOCK_EX)
            holder, _, end = read(self.path).partition(" ")
            if not is_allowed(holder == str(os.getpid()), float(end or 0) < time.time()):
                return False
            write(self.path, f"{os.getpid()} {time.time() + seconds}")
            return True
        finally:
            os.close(guard)

    def acquire(self):
        return self.change(lambda is_mine, is_over: is_over, 30)

    def release(self):
        self.change(lambda is_mine, is_over: is_mine, -1)

    def held(self):
        return read(self.path).startswith(f"{os.getpid()} ")


class NeverAsks(Lease):
    """This lease is broken: `held` says yes without reading the lease file."""

    def held(self):
        return True


class EndsWhenItHasLost(Lease):
    def held(self):
        return super().held() or os._exit(1)


class Renews(Lease):
    def acquire(self):
        import threading

        if not super().acquire():
            return False
        self.stop = threading.Event()
        threading.Thread(target=self.renew, args=[self.stop], daemon=True).start()
        return True

    def renew(self, stop):
        while not stop.wait(10):
            self.change(lambda is_mine, is_over: is_mine and not stop.is_set(), 30)

    def release(self):
        self.stop.set()
        super().release()


class PidFile:
    first_line = "{}"

    def __init__(self, path):
        self.path = path

    def acquire(self):
        holder = read(self.path)
        if holder and os.path.exists(f"/proc/{holder}"):
            return f"no {holder}"
        return write(self.path, str(os.getpid()))

    def release(self):
        os.unlink(self.path)


class Panics(Flock):
    """This lock ends its process at the second release of a schedule."""

    def release(self):
        if read(self.path + ".seen"):
            raise SystemExit("panic: the second release")
        write(self.path + ".seen", "once")
        super().release()


class Key:
    """This lock is a Redis key. Its acquire also checks that the value which `prepare` stored is there.

    It speaks the Redis protocol by hand, because the client library is slow to import.
    """

    first_line = '{"needs": "redis", "lease_seconds": 30, "calls": ["prepare"]}'

    def __init__(self, url):
        self.url = url

    def ask(self, command):
        import socket
        from urllib.parse import urlsplit

        if not hasattr(self, "server"):
            address = urlsplit(self.url)
            self.server = socket.create_connection((address.hostname, address.port)).makefile("rwb")
            if address.password:
                self.ask(f"AUTH {address.password}")
        words = command.split()
        self.server.write(f"*{len(words)}\r\n{''.join(f'${len(w)}' + CRLF + w + CRLF for w in words)}".encode())
        self.server.flush()
        answer = self.server.readline().strip()
        return self.server.readline().strip() if answer[:1] == b"$" and answer != b"$-1" else answer

    def prepare(self):
        self.ask("SET name job")

    def acquire(self):
        assert self.ask("GET name") == b"job"
        return self.ask("SET job taken NX EX 30") == b"+OK"

    def release(self):
        self.ask("DEL job")


class KeyWithAScript(Key):
    """This driver leaves the server to --needs. Its `prepare` loads a script, which its acquire relies on."""

    first_line = '{"lease_seconds": 30, "calls": ["prepare"]}'
    script = "return(1)"

    def prepare(self):
        super().prepare()
        self.ask(f"SCRIPT LOAD {self.script}")

    def acquire(self):
        import hashlib

        assert self.ask(f"EVALSHA {hashlib.sha1(self.script.encode()).hexdigest()} 0") == b":1"
        return super().acquire()


class AdvisoryLock:
    """This driver needs --needs postgres, because it connects before it prints its first line."""

    first_line = "{}"

    def __init__(self, url):
        import psycopg

        self.server = psycopg.connect(url, autocommit=True)

    def acquire(self):
        return self.server.execute("select pg_try_advisory_lock(7)").fetchone()[0]

    def release(self):
        self.server.execute("select pg_advisory_unlock_all()")


CRLF = "\r\n"

if __name__ == "__main__":
    lock = globals()[sys.argv[1]](sys.argv[2])
    print(lock.first_line)
    for line in sys.stdin:
        name, *words = line.split()
        try:
            answer = getattr(lock, name)(*words)
        except Exception as error:
            answer = f"error {error!r}"
        print({False: "no", True: "yes", None: "yes"}.get(answer, answer))
