"""These test locks read their host name and PID only once, when this module is imported."""

import os
from contextlib import suppress

WHO_AT_IMPORT = f"{os.uname().nodename} {os.getpid()}"


class SignsWithItsImport:
    """This lock is a symlink that names its holder by host name and PID.

    Two containers may have the same host name and PID. Each then takes the other's symlink for its own.
    """

    def __init__(self, path):
        self.link = f"{path}.link"

    def name(self):
        return WHO_AT_IMPORT

    def acquire(self):
        with suppress(FileExistsError):
            os.symlink(self.name(), self.link)
        return os.readlink(self.link) == self.name()

    def release(self):
        os.unlink(self.link)


class SignsWithAToken(SignsWithItsImport):
    def name(self):
        return vars(self).setdefault("token", f"{WHO_AT_IMPORT} {os.urandom(4).hex()}")
