"""What `vlmexp check` reports, and `vlmexp train` proves before step 1."""
