"""What a user of each library would write: a `setup`, the `threads` and a `check`."""
