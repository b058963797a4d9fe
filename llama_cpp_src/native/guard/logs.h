// llama.cpp's log, collected into lines without Python and handed over when a call returns.
#pragma once

#include <Python.h>

namespace pyllama::logs {

void install(PyObject * sink);  // sink(level, line)
bool deliver();                 // needs the GIL; false if the sink raised
void mute();

}  // namespace pyllama::logs
