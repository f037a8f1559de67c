"""Creates files that exist only in memory. Some builds of Python, such as conda-forge's, lack `os.memfd_create`."""

from lockfuzz.world.kernel.ptrace import libc, raise_errno

_CLOSE_ON_EXEC = 1


def memory_file(name: str) -> int:
    descriptor: int = libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise_errno()
    return descriptor
