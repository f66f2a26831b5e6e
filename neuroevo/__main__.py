import sys

from neuroevo.cli.main import main

sys.exit(main())
