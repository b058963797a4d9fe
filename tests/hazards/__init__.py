"""Each way in which llama.cpp itself crashes, hangs or goes silently wrong when misused.

A test's name says what pyllama does, and its docstring what llama.cpp alone would do. The hazards
of grammars are in tests/constraints.
"""
