"""Defines the adapters for published Redis locks. Each calls its lock as the library's documentation shows."""

from contextlib import suppress
from typing import Any

import redis

NAME, SECONDS = "jobs", 30


class _Lease:
    needs = "redis"
    lease_seconds = SECONDS
    lock: Any
    expired: type[Exception]  # What the library raises if the lease has expired before the release.

    def acquire(self) -> bool:
        return bool(self.lock.acquire(blocking=False))

    def release(self) -> None:
        with suppress(self.expired):
            self.lock.release()


class RedisPyLock(_Lease):
    def __init__(self, url: str) -> None:
        self.lock = redis.Redis.from_url(url).lock(NAME, timeout=SECONDS)
        self.expired = redis.exceptions.LockNotOwnedError

    def held(self) -> bool:
        return bool(self.lock.owned())


class PythonRedisLock(_Lease):
    def __init__(self, url: str) -> None:
        import redis_lock

        self.lock = redis_lock.Lock(redis.Redis.from_url(url), NAME, expire=SECONDS, auto_renewal=True)
        self.expired = redis_lock.NotAcquired


class PotteryRedlock(_Lease):
    def __init__(self, url: str) -> None:
        import pottery

        self.lock = pottery.Redlock(key=NAME, masters={redis.Redis.from_url(url)}, auto_release_time=SECONDS)
        self.expired = pottery.ReleaseUnlockedLock

    def held(self) -> bool:
        return bool(self.lock.locked())
