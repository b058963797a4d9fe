# Read just after llama.cpp's project(). llama-cpp-python also compiles the library of llama.cpp's
# tools, which pyllama does not bundle. It forces the option on, which a plain variable outranks.
set(LLAMA_BUILD_COMMON OFF)
