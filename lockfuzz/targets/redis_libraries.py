"""Defines the adapters for published Redis locks. Each calls its lock as the library's documentation shows."""

from contextlib import suppress
from typing import Any

import redis

NAME, SECONDS = "jobs", 30


class RedisPyLock:
    needs = "redis"
    lease_seconds = SECONDS

    def __init__(self, url: str) -> None:
        self.lock: Any = redis.Redis.from_url(url).lock(NAME, timeout=SECONDS, blocking=False)

    def acquire(self) -> bool:
        return bool(self.lock.acquire())

    def held(self) -> bool:
        return bool(self.lock.owned())

    def release(self) -> None:
        with suppress(redis.exceptions.LockNotOwnedError):  # The lease may have expired before the release.
            self.lock.release()


class PythonRedisLock:
    needs = "redis"
    lease_seconds = SECONDS

    def __init__(self, url: str) -> None:
        import redis_lock

        self.lock = redis_lock.Lock(redis.Redis.from_url(url), NAME, expire=SECONDS, auto_renewal=True)

    def acquire(self) -> bool:
        return bool(self.lock.acquire(blocking=False))

    def release(self) -> None:
        import redis_lock

        with suppress(redis_lock.NotAcquired):  # The lease may have expired before the release.
            self.lock.release()


class PotteryRedlock:
    needs = "redis"
    lease_seconds = SECONDS

    def __init__(self, url: str) -> None:
        import pottery

        self.lock = pottery.Redlock(key=NAME, masters={redis.Redis.from_url(url)}, auto_release_time=SECONDS)

    def acquire(self) -> bool:
        return bool(self.lock.acquire(blocking=False))

    def held(self) -> bool:
        return bool(self.lock.locked())

    def release(self) -> None:
        import pottery

        with suppress(pottery.ReleaseUnlockedLock):  # The lease may have expired before the release.
            self.lock.release()
