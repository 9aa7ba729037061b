# Included by llama.cpp's CMake project. Layaway binds libllama alone, and leaving out the
# common library more than halves the build.
set(LLAMA_BUILD_COMMON OFF CACHE BOOL "" FORCE)
set(LLAMA_BUILD_COMMON OFF)
