"""The checks that llama.cpp's rules files call, because they do not fit in one expression.

A function that a `check` rule calls returns what is wrong, or None.
"""
