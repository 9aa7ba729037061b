// The two matrix products of attention over one tile: queries by keys, and weights by values.
//
// A few rows read the cache as it is. For many rows it pays to unpack the tile into floats first,
// with the keys transposed so that a score needs no sum across lanes.
#pragma once

#include "attention.h"
#include "../simd.h"
#include "tiles.h"

namespace layaway {

constexpr int FEW_ROWS = 12;
// A Q8_0 block is an F16 scale and 32 signed bytes. As F16, that many values fill a cache line.
constexpr size_t BLOCK = 32, Q8_0_BYTES = 2 + BLOCK;

// One head of a tile's cells in the cache, and what will be read after it.
template <Format FORMAT>
struct Cells {
    const char* const* now;
    const char* const* next;

    [[gnu::always_inline]] Floats load(int cell, size_t column) const {
        if constexpr (FORMAT == Format::F16) {
            return load_halves(now[cell] + 2 * column);
        } else {
            const char* block = now[cell] + column / BLOCK * Q8_0_BYTES;
            uint16_t scale;
            std::memcpy(&scale, block, sizeof scale);
            return load_bytes(block + 2 + column % BLOCK) * splat_half(scale);
        }
    }

    // A head's cells lie too far apart for the processor to prefetch them, so each load goes with
    // one of these. They fill the second-level cache: filling the first was slower.
    [[gnu::always_inline]] void prefetch(int cell, size_t column) const {
        if (column % BLOCK) return;
        if constexpr (FORMAT == Format::F16) {
            __builtin_prefetch(next[cell] + 2 * column, 0, 2);
        } else {
            const char* block = next[cell] + column / BLOCK * Q8_0_BYTES;
            __builtin_prefetch(block, 0, 2);
            __builtin_prefetch(block + Q8_0_BYTES - 1, 0, 2);
        }
    }
};

struct Unpacked {
    const float* data;
    size_t stride;

    Floats load(int row, size_t column) const {
        return layaway::load(data + row * stride + column);
    }
    void prefetch(int, size_t) const {}
};

// ROWS by VECTORS of the product, kept in registers throughout.
template <bool ADD, int ROWS, int VECTORS, class Matrix>
[[gnu::always_inline]] inline void multiply_block(float* const* out, const float* const* left,
                                                  Matrix right, int depth, size_t column) {
    Floats sums[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            sums[r][v] = ADD ? load(out[r] + column + v * LANES) : splat(0);
        }
    }
    for (int k = 0; k < depth; k++) {
        Floats loaded[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            right.prefetch(k, column + v * LANES);
            loaded[v] = right.load(k, column + v * LANES);
        }
        UNROLLED for (int r = 0; r < ROWS; r++) {
            const Floats factor = splat(left[r][k]);
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += factor * loaded[v];
        }
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) store(out[r] + column + v * LANES, sums[r][v]);
    }
}

// out[rows][width] = left[rows][depth] * right[depth][width]. With ADD, it is added to `out`.
template <bool ADD, class Matrix>
void multiply(float* const* out, const float* const* left, Matrix right, int rows, int depth,
              size_t width) {
    in_groups<6>(0, rows, [&](int first, auto count) {
        constexpr int ROWS = decltype(count)::value;
        constexpr int VECTORS = 4 * (ROWS + 1) < REGISTERS ? 4 : 2;
        constexpr size_t STEP = VECTORS * LANES;
        for (size_t i = 0; i < width / STEP; i++) {
            multiply_block<ADD, ROWS, VECTORS>(out + first, left + first, right, depth, i * STEP);
        }
        for (size_t column = width / STEP * STEP; column < width; column += LANES) {
            multiply_block<ADD, ROWS, 1>(out + first, left + first, right, depth, column);
        }
    });
}

// The scores of ROWS queries for LANES cells, taken four cells at a time.
template <int ROWS, class Keys>
inline void dot_block(float* const* scores, const float* const* queries, Keys keys, int first,
                      size_t width) {
    Floats folded[ROWS][LANES / 4];
    for (int four = 0; four < LANES / 4; four++) {
        const int cell = first + 4 * four;
        Floats sums[ROWS][4] = {};
        for (size_t column = 0; column < width; column += LANES) {
            UNROLLED for (int c = 0; c < 4; c++) {
                keys.prefetch(cell + c, column);
                const Floats key = keys.load(cell + c, column);
                UNROLLED for (int r = 0; r < ROWS; r++) {
                    sums[r][c] += key * load(queries[r] + column);
                }
            }
        }
        UNROLLED for (int r = 0; r < ROWS; r++) folded[r][four] = fold<4>(sums[r]);
    }
    UNROLLED for (int r = 0; r < ROWS; r++) store(scores[r] + first, fold<LANES / 4, 4>(folded[r]));
}

template <class Keys>
Unpacked unpack_transposed(float* buffer, Keys keys, int cells, size_t width) {
    for (int first = 0; first < cells; first += LANES) {
        for (size_t column = 0; column < width; column += LANES) {
            Floats square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) {
                keys.prefetch(first + i, column);
                square[i] = keys.load(first + i, column);
            }
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) {
                store(buffer + (column + i) * TILE + first, square[i]);
            }
        }
    }
    return {buffer, TILE};
}

// NaN and infinity become zero. A weight of zero wouldn't hide them from another sequence's rows.
template <class Values>
Unpacked unpack(float* buffer, Values values, int cells, size_t width) {
    for (int cell = 0; cell < cells; cell++) {
        for (size_t column = 0; column < width; column += LANES) {
            values.prefetch(cell, column);
            const Floats x = values.load(cell, column);
            store(buffer + cell * width + column, zero_where(x - x != splat(0), x));
        }
    }
    return {buffer, width};
}

// scores[rows][cells] = queries * keys. Each row of scores is written up to a whole vector.
template <class Keys>
void score(float* const* scores, const float* const* queries, Keys keys, int rows, int cells,
           int width, float* buffer) {
    if (rows > FEW_ROWS) {
        const Unpacked unpacked = unpack_transposed(buffer, keys, cells, width);
        const int whole_vectors = (cells + LANES - 1) / LANES * LANES;
        multiply<false>(scores, queries, unpacked, rows, width, whole_vectors);
        return;
    }
    in_groups<(REGISTERS > 16 ? 4 : 3)>(0, rows, [&](int first, auto count) {
        for (int cell = 0; cell < cells; cell += LANES) {
            dot_block<decltype(count)::value>(scores + first, queries + first, keys, cell, width);
        }
    });
}

// sums[rows][width] += weights * values. With `masked`, some of the rows mustn't see some cells.
template <class Values>
void weigh(float* const* sums, const float* const* weights, Values values, int rows, int cells,
           int width, bool masked, float* buffer) {
    if (rows > FEW_ROWS || masked) {
        multiply<true>(sums, weights, unpack(buffer, values, cells, width), rows, cells, width);
    } else {
        multiply<true>(sums, weights, values, rows, cells, width);
    }
}

}  // namespace layaway
