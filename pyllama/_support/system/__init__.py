"""All that differs between operating systems.

The code for Linux is tested. The code for macOS is written from Apple's manuals.
"""
