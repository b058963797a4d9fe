"""What `Session` and `Engine` share. Its public names are exported from `pyllama`."""
