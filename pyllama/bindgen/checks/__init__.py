"""From a C API and a rules file to the data by which `pyllama.checked` wraps each function.

syntax.py      the text of a rules file -> its blocks and rules
matching.py    those -> the rules of each type and function, once they are known to fit the headers
ownership.py   what each function does to handles
code.py        the Python source that checks a function's other arguments
emit.py        all of it as JSON, and the list of what is left unchecked
rules/         llama.cpp's own rules files
"""
