import sys

from fusery.cli import main

sys.exit(main())
