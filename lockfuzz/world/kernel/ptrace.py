"""Calls ptrace through ctypes, on x86_64 and aarch64. A request for a dead tracee raises ProcessLookupError."""

import ctypes
import errno
import os
import platform
import struct
from typing import NoReturn

MACHINE = platform.machine()
ARCHITECTURE = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}.get(MACHINE, 0)
FOREIGN_CALL = -2  # Replaces the number of any system call of another architecture.
WAIT_ALL = 0x40000000
FORK, VFORK, CLONE, EXEC, SECCOMP, STOP = 1, 2, 3, 4, 7, 128
SYSCALL_STOP = 0x85

_POKETEXT, _POKEUSER, _CONT, _SYSCALL = 4, 6, 7, 24
_GETEVENTMSG, _GETREGSET, _SETREGSET = 0x4201, 0x4204, 0x4205
_SEIZE, _INTERRUPT, _LISTEN, _GET_SYSCALL_INFO = 0x4206, 0x4207, 0x4208, 0x420E
_RESTART_UNLESS_HANDLED = -512  # The kernel's internal ERESTARTSYS.
_EXITKILL = 1 << 20
_OPTIONS = 1 | _EXITKILL | sum(1 << event for event in (FORK, VFORK, CLONE, EXEC, SECCOMP))
_GENERAL_REGISTERS, _ARM_SYSCALL_NUMBER = 1, 0x404
_AT_IGNORE, _AT_SYSINFO_EHDR = 1, 33
_PAGE = 4096

_X86 = MACHINE == "x86_64"
# Indexes in the kernel's user_regs_struct.
_ARGUMENTS = (14, 13, 12, 7, 9, 8) if _X86 else (0, 1, 2, 3, 4, 5)
_RESULT, _COUNTER, _STACK = (10, 16, 19) if _X86 else (0, 32, 31)
_X86_SYSCALL_NUMBER = 15
_X86_REGISTERS = {"r13": 2, "r12": 3, "rbx": 5, "r10": 7, "r9": 8, "rsi": 13, "rdi": 14}
_RT_SIGQUEUEINFO, _RT_TGSIGQUEUEINFO = (129, 297) if _X86 else (138, 240)
_SI_QUEUE, _SI_TIMER = -1, -2

# PyDLL keeps Python's interpreter lock during a call, which is safe because none of the calls made through it blocks.
libc = ctypes.PyDLL(None, use_errno=True)
_word = ctypes.c_long
libc.ptrace.argtypes = [_word] * 4
libc.ptrace.restype = _word
for _function in (libc.process_vm_readv, libc.process_vm_writev):
    _function.argtypes = [_word] * 6
    _function.restype = _word

# The supervisor has one thread, so one set of buffers serves every call.
_info = ctypes.create_string_buffer(88)
_data = ctypes.create_string_buffer(_PAGE)
_view = memoryview(_data).cast("B")
_registers = (_word * 34)()
_vectors = (_word * 4)()
_INFO, _DATA = ctypes.addressof(_info), ctypes.addressof(_data)
_REGISTERS, _VECTORS = ctypes.addressof(_registers), ctypes.addressof(_vectors)
_unpack_entry = struct.Struct("4xI16x7q").unpack_from
_pack_vectors = struct.Struct("4q").pack_into
_ptrace, _read, _write = libc.ptrace, libc.process_vm_readv, libc.process_vm_writev
_unpack_result = struct.Struct("24xq").unpack_from


def _request(request: int, tid: int, address: int = 0, data: int = 0) -> None:
    if _ptrace(request, tid, address, data) < 0:
        raise_errno()


def raise_errno() -> NoReturn:
    number = ctypes.get_errno()
    raise OSError(number, os.strerror(number))


def seize(pid: int) -> None:
    _request(_SEIZE, pid, 0, _OPTIONS)


def resume(tid: int, signal: int = 0, *, until_exit: bool = False) -> None:
    """Lets a stopped thread run. With `until_exit`, the thread stops again when its system call returns."""
    if _ptrace(_SYSCALL if until_exit else _CONT, tid, 0, signal) < 0:
        raise_errno()


def interrupt(tid: int) -> None:
    _request(_INTERRUPT, tid)


def listen(tid: int) -> None:
    """Leaves a thread that a stop signal has stopped in that state, until it gets SIGCONT."""
    _request(_LISTEN, tid)


def end_by_signal(tid: int) -> None:
    """Makes a system call that has just returned end as if a signal had interrupted it.

    The kernel then fails the call with EINTR or restarts it, depending on how the signal's handler was installed.
    """
    set_result(tid, _RESTART_UNLESS_HANDLED)
    interrupt(tid)  # The interrupt makes the kernel act on ERESTARTSYS, even if another thread takes the signal.


def event_message(tid: int) -> int:
    _request(_GETEVENTMSG, tid, 0, _VECTORS)
    return int(_vectors[0])


def syscall_entry(tid: int) -> tuple[int, ...]:
    """Returns the number and then the six arguments of the system call at which the thread is stopped."""
    if _ptrace(_GET_SYSCALL_INFO, tid, 88, _INFO) < 0:
        raise_errno()
    entry = _unpack_entry(_info)
    return entry[1:] if entry[0] == ARCHITECTURE else (FOREIGN_CALL, *entry[2:])


def syscall_result(tid: int) -> int:
    _request(_GET_SYSCALL_INFO, tid, 88, _INFO)
    return int(_unpack_result(_info)[0])


def _transfer(request: int, tid: int, kind: int = _GENERAL_REGISTERS, size: int = 8 * (27 if _X86 else 34)) -> None:
    """Copies a set of registers from the thread into `_registers` (_GETREGSET), or back (_SETREGSET)."""
    _pack_vectors(_vectors, 0, _REGISTERS, size, 0, 0)
    _request(request, tid, kind, _VECTORS)


def _set_register(tid: int, index: int, value: int) -> None:
    if _X86:
        _request(_POKEUSER, tid, 8 * index, value)
        return
    _transfer(_GETREGSET, tid)
    _registers[index] = value
    _transfer(_SETREGSET, tid)


def set_argument(tid: int, index: int, value: int) -> None:
    _set_register(tid, _ARGUMENTS[index], value)


def restore_argument(tid: int, index: int, value: int) -> None:
    """Programs rely on a system call preserving their arguments' registers, except the one that holds the result."""
    if _ARGUMENTS[index] != _RESULT:
        set_argument(tid, index, value)


def set_result(tid: int, result: int) -> None:
    _set_register(tid, _RESULT, result)


def skip(tid: int, result: int) -> None:
    """Gives a result to the system call that the thread is about to make, without running the call."""
    _set_register(tid, _RESULT, result)
    if _X86:
        _set_register(tid, _X86_SYSCALL_NUMBER, -1)
    else:
        _registers[0] = -1
        _transfer(_SETREGSET, tid, _ARM_SYSCALL_NUMBER, 4)


def rewind(tid: int, number: int, first_argument: int) -> None:
    """Makes the thread repeat the system call that has just returned."""
    _transfer(_GETREGSET, tid)
    _registers[_COUNTER] -= 2 if _X86 else 4
    _registers[_RESULT] = number if _X86 else first_argument
    _transfer(_SETREGSET, tid)


def divert(tid: int, address: int, way_back: str, **registers: int) -> None:
    """Makes an x86_64 thread jump to `address`. The register `way_back` gets its old instruction pointer."""
    _transfer(_GETREGSET, tid)
    for name, value in {**registers, way_back: _registers[_COUNTER]}.items():
        _registers[_X86_REGISTERS[name]] = value
    _registers[_COUNTER] = address
    _transfer(_SETREGSET, tid)


def write_code(tid: int, address: int, code: bytes) -> None:
    """Writes machine code into a read-only page of the tracee, which thereby gets its own copy of the page."""
    for number, word in enumerate(memoryview(code + bytes(-len(code) % 8)).cast("q")):
        _request(_POKETEXT, tid, address + 8 * number, word)


def stack_pointer(tid: int) -> int:
    _transfer(_GETREGSET, tid)
    return int(_registers[_STACK])


def read(tid: int, address: int, size: int) -> bytes:
    """Returns `size` bytes of the tracee's memory, or fewer if the memory is not mapped."""
    buffer = _data if size <= _PAGE else ctypes.create_string_buffer(size)
    _pack_vectors(_vectors, 0, ctypes.addressof(buffer), size, address, size)
    count = _read(tid, _VECTORS, 1, _VECTORS + 16, 1, 0)
    if count > 0:
        return buffer[:count]  # type: ignore[return-value]
    if count < 0 and ctypes.get_errno() in (errno.EPERM, errno.ENOSYS):
        return _read_through_proc(tid, address, size)
    return b""


def _read_through_proc(tid: int, address: int, size: int) -> bytes:
    """For a container that denies process_vm_readv. Raises PermissionError if this way is denied too."""
    with open(f"/proc/{tid}/mem", "rb", buffering=0) as memory:
        try:
            return os.pread(memory.fileno(), size, address)
        except OSError:
            return b""


def why_unreadable(pid: int) -> str:
    """Returns the reason why process_vm_readv is denied for the process, or "" if it works."""
    # The address 0 will do, because the kernel reports a denial before it notices a bad address.
    _pack_vectors(_vectors, 0, _DATA, 1, 0, 1)
    _read(pid, _VECTORS, 1, _VECTORS + 16, 1, 0)
    number = ctypes.get_errno()
    return f"process_vm_readv: {os.strerror(number)}" if number in (errno.EPERM, errno.ENOSYS) else ""


def write(tid: int, address: int, data: bytes) -> None:
    size = len(data)
    buffer = _data if size <= _PAGE else ctypes.create_string_buffer(size)
    ctypes.memmove(buffer, data, size)
    _pack_vectors(_vectors, 0, ctypes.addressof(buffer), size, address, size)
    _write(tid, _VECTORS, 1, _VECTORS + 16, 1, 0)


def read_text(tid: int, address: int) -> str:
    text, end, _ = read(tid, address, min(256, _PAGE - address % _PAGE)).partition(b"\0")
    while not end and len(text) < _PAGE:
        start = address + len(text)
        if not (piece := read(tid, start, _PAGE - start % _PAGE)):
            break
        text, end, _ = (text + piece).partition(b"\0")
    return text.decode("utf-8", "surrogateescape")


def read_pair(tid: int, address: int) -> tuple[int, int]:
    """Returns the two 64-bit words at an address in the tracee's memory, such as the fields of a timespec."""
    first, second = struct.unpack("qq", read(tid, address, 16).ljust(16, b"\0"))
    return first, second


def send_signal(pid: int, tid: int, number: int, timer_value: int | None) -> None:
    """Signals the process, or its thread `tid` unless that is 0. Some handlers check for a timer's `timer_value`."""
    _view[:128] = struct.pack("3i12xQ96x", number, 0, _SI_QUEUE if timer_value is None else _SI_TIMER, timer_value or 0)
    call = (_RT_TGSIGQUEUEINFO, pid, tid) if tid else (_RT_SIGQUEUEINFO, pid)
    libc.syscall(*map(_word, (*call, number, _DATA)))


def hide_vdso(tid: int) -> tuple[int, int]:
    """Drops the vDSO from the auxiliary vector after an exec. Returns the entry's address and the vDSO's, or zeros."""
    if address := auxiliary_entry(tid, _AT_SYSINFO_EHDR):
        write(tid, address, struct.pack("q", _AT_IGNORE))
    return address, address and read_pair(tid, address)[1]


def auxiliary_entry(tid: int, wanted: int) -> int:
    """Returns the address of an entry in the auxiliary vector just after an exec, or 0 if it has none with that key."""
    address = stack_pointer(tid)
    address += 8 * (read_pair(tid, address)[0] + 2)  # Skip argc and argv.
    while True:
        words = memoryview(read(tid, address, _PAGE - address % _PAGE)).cast("q").tolist()
        if 0 in words or not words:
            break
        address += 8 * len(words)
    address += 8 * (words.index(0) + 1) if words else 0  # Skip the environment.
    while key := read_pair(tid, address)[0]:
        if key == wanted:
            return address
        address += 16
    return 0
