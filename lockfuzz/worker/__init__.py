"""The code that runs inside workers, beside the lock under test.

Every worker is a fork or a fresh start of this code, so the package imports as little as it can: neither Hypothesis nor
pytest, and no other part of lockfuzz.
"""

# These are the file descriptors of a worker's sockets to the supervisor, one for each of the worker's two threads. The
# tracer does not intercept system calls on them.
CHANNELS = (61, 62)
# When a worker gets this signal, it writes its Python stack to this file descriptor. The supervisor reads the stack to
# name the source line of a system call that the sandbox refused.
TRACEBACK_SIGNAL, TRACEBACK_DESCRIPTOR = 63, 60
MESSAGE_BYTES = 32768  # This is the size of the largest message that a worker can receive.
LINE_BYTES = 256  # This is the size of the buffer in which a thread keeps its current source file and line number.
# A thread calls access() on this made-up path to tell the tracer that it has reached the line where it is to be
# preempted.
LINE_MARKER = "/lockfuzz/between-two-lines"
# A thread calls access() on this made-up path to tell the tracer that it has reached the await where its call is to be
# cancelled.
AWAIT_MARKER = "/lockfuzz/at-an-await"
# A race's result is this text and a class name, if an object of that class was returned and cannot be compared.
INCOMPARABLE = "cannot compare "
LATE_IMPORTS = "imports"  # In this file, an operation of a race lists the modules that it has imported.
# A worker exits with this status when the whole program that it runs as its lock has ended without being asked to.
ENDED_BY_ITSELF = 113
