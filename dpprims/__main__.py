from dpprims.cli import main

raise SystemExit(main())
