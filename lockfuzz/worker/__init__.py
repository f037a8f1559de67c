"""The code that runs inside workers, beside the lock under test.

Every worker is a fork or a fresh start of this code, so the package imports as little as it can: neither Hypothesis nor
pytest, and no other part of lockfuzz.
"""

# The descriptors of the sockets to the supervisor, one for each thread. The tracer ignores system calls on them.
CHANNELS = (61, 62)
# At this signal, a worker writes its Python stack to this descriptor, so that a message can name a source line.
TRACEBACK_SIGNAL, TRACEBACK_DESCRIPTOR = 63, 60
MESSAGE_BYTES = 32768  # The largest message that a worker can receive.
LINE_BYTES = 256  # The buffer in which a thread keeps its current source file and line number.
# By an access() on one of these paths, a thread tells the tracer that it is where it is to be preempted or cancelled.
LINE_MARKER = "/lockfuzz/between-two-lines"
AWAIT_MARKER = "/lockfuzz/at-an-await"
# A race's result is this text and a class name, if an object of that class was returned and cannot be compared.
INCOMPARABLE = "cannot compare "
LATE_IMPORTS = "imports"  # In this file, an operation of a race lists the modules that it has imported.
ENDED_BY_ITSELF = 113  # A worker's status when the program that is its lock has ended without being asked to.
