// Asks Linux for huge pages under a model's weights.
//
// Each token reads all the weights, so with small pages the processor keeps missing its table of
// addresses, which costs about 5%. Many systems give huge pages only to memory that asks for them
// before it is filled, and ggml does not ask.
#pragma once

namespace pyllama::huge_pages {

void install();  // once, before any model is loaded

// While one of these lives, the CPU buffers that its thread allocates ask for huge pages.
struct Wanted {
    Wanted();
    ~Wanted();
};

}  // namespace pyllama::huge_pages
