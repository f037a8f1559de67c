"""Numbers of the kernel's interface that some builds of Python lack. They are the same on x86_64 and aarch64.

Python has only the names that the C headers had where it was compiled. Portable builds, such as conda-forge's, are
compiled against headers as old as those of glibc 2.12 and Linux 2.6.32, whatever kernel they later run on.
"""

import os

CLOCK_BOOTTIME = 7
O_PATH = 0o10000000
O_TMPFILE = 0o20000000 | os.O_DIRECTORY
RWF_DSYNC, RWF_SYNC, RWF_APPEND = 2, 4, 16
