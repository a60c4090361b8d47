"""What each `dpprims` command does."""
