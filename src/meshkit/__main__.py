import sys

from meshkit.cli.main import main

sys.exit(main())
