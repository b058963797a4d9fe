// ggml's BLAS back end on OpenBLAS: which matrix products it gets, and which threads compute them.
#pragma once

namespace pyllama::blas {

enum class Use { NEVER, WHERE_IT_WINS, ALWAYS };

Use wanted();  // what PYLLAMA_BLAS asks for; it throws if that has a bad value

// Does nothing unless llama.cpp has that back end. Call it once, before any context is made.
void adopt(Use asked);

}  // namespace pyllama::blas
