"""Random operations on many threads, in a child process that may crash or hang."""
