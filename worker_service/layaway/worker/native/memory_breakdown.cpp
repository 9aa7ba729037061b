// llama.cpp reports its memory as a C++ map, which ctypes can't read. This is the same in C.

#include "llama-ext.h"

// The GPU that holds a kind of buffer, or null for host memory. A GPU's pinned buffers are the
// host's, and so are the CPU's repacked weights, although ggml doesn't call those host buffers.
static ggml_backend_dev_t gpu_of(ggml_backend_buffer_type_t type) {
    ggml_backend_dev_t device = ggml_backend_buft_get_device(type);
    if (!device || ggml_backend_buft_is_host(type)) {
        return nullptr;
    }
    const auto kind = ggml_backend_dev_type(device);
    const bool gpu = kind == GGML_BACKEND_DEVICE_TYPE_GPU || kind == GGML_BACKEND_DEVICE_TYPE_IGPU;
    return gpu ? device : nullptr;
}

// Writes the bytes of weights, cache and compute buffers on `gpu`, or with null, in host memory.
// For a model that was loaded with `no_alloc`, they are the bytes that it would take.
extern "C" LLAMA_API void layaway_memory_breakdown(
        const llama_context * context, ggml_backend_dev_t gpu, size_t bytes[3]) {
    bytes[0] = bytes[1] = bytes[2] = 0;
    for (const auto & [type, use] : llama_get_memory_breakdown(context)) {
        if (gpu_of(type) == gpu) {
            bytes[0] += use.model;
            bytes[1] += use.context;
            bytes[2] += use.compute;
        }
    }
}
