"""The NFS server runs a request, restarts before it has answered, and runs it again when the client sends it anew."""

from lockfuzz.data.history import SENT_TWICE
from lockfuzz.hazards.base import FaultHazard
from lockfuzz.hazards.nfs import NFS, NfsFault


class SentTwice(NfsFault, FaultHazard):
    name = "nfs-resend"
    summary = "with nfs: a request that makes or removes a name is run twice, and fails for its own success"
    errors = frozenset([SENT_TWICE])
    comes_after = NFS


HAZARD = SentTwice()
