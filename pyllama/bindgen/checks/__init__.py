"""From a C API and a rules file to the data by which `pyllama.checked` wraps each function.

syntax.py           the text of a rules file -> its blocks and rules
matching.py         those -> the rules of each type and function, once they are known to fit
ownership.py        what each function does to handles
function_code.py    the Python source that checks its other arguments
struct_code.py      the same for a struct's fields; pieces.py has what both use
emit.py             all of it as JSON, and the list of what is left unchecked
rules/              llama.cpp's own rules files
"""
