"""Each way in which llama.cpp itself crashes, hangs or goes silently wrong when misused.

A test's docstring says what llama.cpp would do. Those of grammars are in tests/constraints.
"""
