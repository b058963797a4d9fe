"""All that differs between operating systems. Linux is tested; macOS follows its manuals."""
