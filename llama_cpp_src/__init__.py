"""The native side of the build: which llama.cpp is bound, and our own C++. Not installed."""
