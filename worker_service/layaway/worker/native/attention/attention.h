// Attention on the CPU that reads each tile of keys and values once, for all the heads, tokens and
// sequences that share it. It knows nothing of ggml, so it can be checked on its own.
#pragma once

#include <cstddef>
#include <cstdint>

namespace layaway {

constexpr int MIN_WIDTH = 64, MAX_WIDTH = 512, WIDTH_STEP = 16;

enum class Format { F16, Q8_0 };

// A layer's keys, or its values. Strides are in bytes.
struct Cache {
    const char* data;
    Format format;
    int width;
    size_t cell_stride, head_stride;
};

// A batch has `slices` of `tokens` queries each. A slice attends to `columns` cells.
struct Attention {
    int slices, tokens, columns, heads, kv_heads;
    const char* queries;  // floats, with these strides in bytes
    size_t slice_stride, token_stride, head_stride;
    Cache keys, values;
    const int32_t* cells;  // [slice][column], negative for padding; null if column i is cell i
    const uint16_t* mask;  // [slice][token][column], F16, added to the scores; may be null
    const float* sinks;    // [head], a further score that has no value; may be null
    float scale;
    float soft_cap;  // 0 for none
    float* output;   // [slice][token][head][values.width]
};

// One of the threads that call `attend` together.
struct Thread {
    int index, count;
    void** shared;  // `count` pointers, the same for all threads
    void (*barrier)(void*);
    void* barrier_argument;
};

// The threads must pass a barrier before any of them exits or calls this again.
void attend(const Attention& attention, const Thread& thread);

}  // namespace layaway
