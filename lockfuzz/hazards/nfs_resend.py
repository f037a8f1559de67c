"""The `nfs-resend` hazard: the NFS server runs one request twice.

The server runs the request, restarts before it has answered, and runs the request again when the client resends it. The
second run fails because the first succeeded, as when a `mkdir` finds its own folder.
"""

from lockfuzz.data.history import SENT_TWICE, Action, Change
from lockfuzz.hazards.base import FaultHazard, View
from lockfuzz.hazards.nfs import NfsFault


class SentTwice(NfsFault, FaultHazard):
    name = "nfs-resend"
    summary = "the NFS server runs a request twice, so that a mkdir, link, unlink or rename works but reports an error"
    errors = frozenset([SENT_TWICE])

    def changes(self, view: View, call: Action) -> list[Change]:
        return super().changes(view, call) if view.state.conditions.nfs_version else []


HAZARD = SentTwice()
