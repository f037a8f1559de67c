import sys

from lockfuzz.cli import main

sys.exit(main())
