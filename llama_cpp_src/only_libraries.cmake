# CMake reads this just after llama.cpp's project(). llama-cpp-python also compiles the library of
# llama.cpp's tools, which pyllama does not bundle. It forces that option on in CMake's cache, and a
# plain variable takes precedence over the cache.
set(LLAMA_BUILD_COMMON OFF)
