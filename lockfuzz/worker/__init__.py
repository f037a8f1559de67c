"""The code that runs inside workers, beside the lock under test.

Every worker is a fork or a fresh start of this code, so it imports as little as it can: neither
Hypothesis nor pytest, and nothing of lockfuzz outside this package.
"""

# The tracer leaves these descriptors alone: one channel for each of a worker's two threads.
CHANNELS = (61, 62)
# At this signal, a worker writes its stack to this descriptor. That names the source line of a refused call.
TRACEBACK_SIGNAL, TRACEBACK_DESCRIPTOR = 63, 60
MESSAGE_BYTES = 32768
LINE_BYTES = 256
LINE_MARKER = "/lockfuzz/between-two-lines"  # a thread looks for this file where it is to be preempted
AWAIT_MARKER = "/lockfuzz/at-an-await"  # and for this one where its call is to be cancelled
ENDED_BY_ITSELF = 113  # a worker's status when the program that it runs has ended unasked
