import sys

from mge_syncbn.cli import main

sys.exit(main())
