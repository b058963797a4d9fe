// llama.cpp logs in fragments, from any thread. They are joined into lines here, without Python,
// and the lines are handed to Python when a call returns.
#pragma once

#include <Python.h>

namespace pyllama::logs {

void install(PyObject * sink);  // `sink` is called with a level and a line, as bytes
bool deliver();                 // needs the GIL; returns false if the sink raised
void mute();                    // drops all further lines, for the interpreter's exit

}  // namespace pyllama::logs
