"""Adapters for the scoreboard's locks that the bundled ones do not fit: other libraries, or versions too old."""

import os


class _RaisesWhenBusy:
    def acquire(self) -> bool:
        try:
            self.lock.acquire()
        except self.busy:
            return False
        return True

    def release(self) -> None:
        self.lock.release()


class TemporaryFileLock(_RaisesWhenBusy):
    def __init__(self, path: str) -> None:
        import portalocker

        self.busy = portalocker.LockException
        self.lock = portalocker.TemporaryFileLock(path + ".lock", timeout=0, fail_when_locked=True)


class GunicornPidfile:
    def __init__(self, path: str) -> None:
        from gunicorn.pidfile import Pidfile

        self.pidfile = Pidfile(path + ".pid")

    def acquire(self) -> bool:
        try:
            self.pidfile.create(os.getpid())
        except RuntimeError:
            return False
        return True

    def release(self) -> None:
        self.pidfile.unlink()


class CeleryPidlock:
    def __init__(self, path: str) -> None:
        self.path = path + ".pid"

    def acquire(self) -> bool:
        from celery.platforms import LockFailed, create_pidlock

        try:
            self.lock = create_pidlock(self.path)
        except (SystemExit, LockFailed):
            return False
        return True

    def release(self) -> None:
        self.lock.release()


class StrictSoftFileLock(_RaisesWhenBusy):
    def __init__(self, path: str) -> None:
        import filelock

        self.busy = filelock.Timeout
        self.lock = filelock.StrictSoftFileLock(path + ".lock", timeout=0)
