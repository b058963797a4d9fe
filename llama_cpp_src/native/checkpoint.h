// A place inside the graph where `pyllama.testing` can stop a thread.
#pragma once

namespace pyllama::checkpoint {

void pass();  // between two operations of a graph; one atomic load unless a test is waiting

}  // namespace pyllama::checkpoint
