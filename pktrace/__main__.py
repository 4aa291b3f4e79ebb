import sys

from pktrace.cli.main import main

sys.exit(main())
