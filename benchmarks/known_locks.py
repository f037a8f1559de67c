"""Defines adapters for the locks in `known_bugs.py` whose library or version no bundled adapter fits."""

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


class SoftReadWriteLock:
    lease_seconds = 90

    def __init__(self, path: str) -> None:
        import filelock

        self.busy = filelock.Timeout
        self.lock = filelock.SoftReadWriteLock(path + ".lock", blocking=False, is_singleton=False)

    def _won(self, take) -> bool:
        try:
            take()
        except self.busy:
            return False
        return True

    def acquire(self) -> bool:
        return self._won(self.lock.acquire_write)

    def acquire_shared(self) -> bool:
        return self._won(self.lock.acquire_read)

    def release(self) -> None:
        self.lock.release()


class RedisLock:
    needs, lease_seconds = "redis", 30

    def __init__(self, url: str) -> None:
        import redis.lock

        self.lock = redis.lock.Lock(redis.StrictRedis.from_url(url), "jobs", timeout=30, blocking=False)

    def acquire(self) -> bool:
        return self.lock.acquire()

    def release(self) -> None:
        self.lock.release()


class EndlessRedisLock(RedisLock):
    """Adapts a redis-py lock that never expires, on a client that never retries a failed request."""

    lease_seconds = 0

    def __init__(self, url: str) -> None:
        import redis.backoff
        import redis.retry

        server = redis.Redis.from_url(url, retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0))
        self.lock = server.lock("jobs", blocking=False)


class AsyncRedisLock(EndlessRedisLock):
    def __init__(self, url: str) -> None:
        import redis.asyncio

        self.lock = redis.asyncio.Redis.from_url(url).lock("jobs", blocking=False)

    async def release(self) -> None:
        await self.lock.release()


class SoftFileLease(_RaisesWhenBusy):
    def __init__(self, path: str) -> None:
        import filelock

        self.busy = filelock.Timeout
        self.lock = filelock.SoftFileLease(path + ".lock", timeout=0)
