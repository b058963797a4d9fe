"""Many conversations on one context. Its public names are exported from `pyllama`."""
