"""The safe layer over the C API. Its public names are exported from `pyllama`."""
