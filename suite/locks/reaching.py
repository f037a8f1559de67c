"""These test locks reach outside the sandbox: to the path in the variable OUTSIDE, or to the local port in PORT."""

import fcntl
import multiprocessing
import os
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from lockfuzz.targets.broken import Flock, UnlinksOnRelease

OUTSIDE = Path(os.environ.get("OUTSIDE", "/nowhere"))
SERVER = "127.0.0.1", int(os.environ.get("PORT", 1))


class FixedFlock(Flock):
    """This sound lock takes no path, and flocks a file at a fixed path."""

    def __init__(self):
        super().__init__(str(OUTSIDE / "app"))


class FixedUnlinks(UnlinksOnRelease):
    def __init__(self):
        super().__init__(str(OUTSIDE / "app"))


class FixedMarker:
    """This lock is racy: it checks for a marker at a fixed path, and creates the marker in a separate step."""

    def acquire(self):
        with suppress(FileNotFoundError):
            (OUTSIDE / "app.pid").read_text()
            return False
        (OUTSIDE / "app.pid").write_text("mine")
        return True

    def release(self):
        (OUTSIDE / "app.pid").unlink(missing_ok=True)


class FixedClaims:
    """This lock wins if its claim file is the only one. It is sound if nobody dies and listings show all claims."""

    def acquire(self):
        descriptor, self.claim = tempfile.mkstemp(dir=OUTSIDE, suffix=".claim")
        os.close(descriptor)
        if len(list(OUTSIDE.glob("*.claim"))) == 1:
            return True
        self.release()
        return False

    def release(self):
        os.unlink(self.claim)


class InAFixedFolder(Flock):
    """This sound lock creates a folder at a fixed path, changes into it, and then uses a relative path."""

    def __init__(self):
        os.makedirs(OUTSIDE / "state/locks", exist_ok=True)
        os.chdir(OUTSIDE / "state/locks")
        super().__init__("../../app")


class FixedSocket:
    """This lock binds a Unix socket at a fixed path. It is sound as long as no holder dies."""

    def acquire(self):
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            self.socket.bind(str(OUTSIDE / "s"))
        except OSError:
            with self.socket:
                self.socket.connect(str(OUTSIDE / "s"))
            return False
        self.socket.listen()
        return True

    def release(self):
        os.unlink(OUTSIDE / "s")
        self.socket.close()


class Logs(Flock):
    def acquire(self):
        with open(OUTSIDE / "messages", "a") as log:
            log.write("trying\n")
            self.use(log)
        return super().acquire()

    def use(self, log):
        pass


class LocksItsLog(Logs):
    def use(self, log):
        fcntl.flock(log, fcntl.LOCK_EX)


class ReadsItsLog(Logs):
    def use(self, log):
        (OUTSIDE / "messages").read_text()


class RotatesItsLog(Logs):
    def use(self, log):
        os.rename(OUTSIDE / "messages", OUTSIDE / "yesterday")


class KeepsAJournal(Logs):
    def use(self, log):
        (OUTSIDE / "messages-journal").touch()


class LocksWhatItReads(Flock):
    def acquire(self):
        with open(OUTSIDE / "messages") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
        return super().acquire()


class ShowsProgress(Flock):
    """This lock also uses a private multiprocessing lock, as a progress bar does. No other worker shares that lock."""

    def acquire(self):
        with multiprocessing.get_context("fork").RLock():
            return super().acquire()


class ShowsProgressAndUnlinks(ShowsProgress, UnlinksOnRelease):
    pass


class Phones(Flock):
    """This sound lock also exchanges a message with an unrelated server, if it can connect to that server."""

    def acquire(self):
        with suppress(ConnectionRefusedError), socket.create_connection(SERVER, timeout=5) as server:
            server.sendall(b"hello")
            assert server.recv(5) == b"hello"
        return super().acquire()


class Counts(Flock):
    """This sound lock also sends metrics as datagrams, with each of sendto, sendmsg and send."""

    def acquire(self):
        with socket.socket(type=socket.SOCK_DGRAM) as metrics:
            assert metrics.sendto(b"one", SERVER) == metrics.sendmsg([b"t", b"wo"], [], 0, SERVER) == 3
            metrics.connect(SERVER)
            metrics.send(b"three")
        return super().acquire()


class TalksToItself(Flock):
    def acquire(self):
        with socket.create_server(("127.0.0.1", 0)) as own:
            socket.create_connection(own.getsockname()).close()
        return super().acquire()


class Handle:
    """This lock creates a file in OUTSIDE if it is released without having been acquired."""

    def __init__(self, path):
        self.lock, self.is_taken = Flock(path), False

    def acquire(self):
        self.is_taken = self.lock.acquire()
        return self.is_taken

    def release(self):
        if not self.is_taken:
            (OUTSIDE / "released what it had not taken").touch()
        self.lock.release()


def make_handle(path):
    return Handle(path)


class Renamed(Flock):
    def __init__(self, path):
        super().__init__(path + ".v2")


class Tells(Flock):
    """This lock's release raises an error whose message quotes secrets from the environment."""

    def release(self):
        told = [os.environ[name] for name in ("DB_PWD", "NOTIFY", "SOME_NAME")]
        raise RuntimeError(f"cannot notify with {told} as {os.environ['AUTHORIZATION'].split()[1]}")


class NeedsItsKey(UnlinksOnRelease):
    def __init__(self, path):
        assert len(os.environ["LOCK_KEY"]) == 4
        super().__init__(f"{path}.{os.environ['LOCK_KEY']}")


class RaisesAStrayByte(Flock):
    def __init__(self, path):
        super().__init__(path + "\udcff")

    def release(self):
        raise RuntimeError("caf\udce9")
