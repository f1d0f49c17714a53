"""`python -m watchstep`."""

from watchstep.cli import main

raise SystemExit(main())
