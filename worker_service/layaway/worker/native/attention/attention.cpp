// Divides attention among the threads, and takes each one's part through the tiles.
//
// A row is one head of one query. The rows that read the same K/V head of a tile, whichever token
// or sequence they belong to, go through it together.

#include "attention.h"

#include "../simd.h"

#ifdef LAYAWAY_SIMD

#include <atomic>

#include "products.h"
#include "softmax.h"
#include "tiles.h"

namespace layaway {
namespace {

// Up to this many queries, the threads divide the cells. Beyond it, they divide the queries.
constexpr int FEW_QUERIES = 32;
// Enough rows to repay unpacking a tile, and few enough to stay in the processor's cache.
constexpr int MOST_JOB_ROWS = 192, LEAST_JOB_ROWS = 24;
// Reading a tile from memory takes about as long as computing this many rows over it.
constexpr int READING_COST = 4;

// Scratch memory that is aligned for vectors, and only ever grows.
class Scratch {
public:
    float* floats(size_t count) {
        if (vectors.size() * LANES < count) vectors.resize(count / LANES + 1);
        return reinterpret_cast<float*>(vectors.data());
    }

private:
    std::vector<Floats> vectors;
};

void find_cells(const char** addresses, const Cache& cache, const Tile& tile, int kv_head) {
    const char* head = cache.data + kv_head * cache.head_stride;
    const size_t stride = cache.cell_stride;
    for (int i = 0; i < TILE; i++) addresses[i] = head + tile.cells[i] * stride;
}

// Some queries and K/V heads, and their results over the tiles that have been read so far.
class Job {
public:
    Plan plan;
    std::atomic<int> jobs_taken;  // the first thread's counts for all

    void start(const Attention& attention, Range job_queries, Range job_kv_heads) {
        a = &attention;
        queries = job_queries;
        kv_heads = job_kv_heads;
        group = a->heads / a->kv_heads;
        plan.make(attention, queries);
        softmaxes.resize(kv_heads.size() * queries.size() * group);
        scaled_queries = query_scratch.floats(softmaxes.size() * a->keys.width);
        float* sums = sum_scratch.floats(softmaxes.size() * a->values.width);
        for (int row = 0; row < rows(); row++) {
            softmaxes[row].reset(sums + size_t(row) * a->values.width, a->values.width);
            scale_query(row);
        }
        const int most = queries.size() * group;
        float* scores = score_scratch.floats(most * TILE);
        reading.resize(most);
        for (int i = 0; i < most; i++) reading.scores[i] = scores + i * TILE;
        unpacked = tile_scratch.floats(TILE * std::max(a->keys.width, a->values.width));
    }

    int rows() const { return softmaxes.size(); }

    void read(int tile_index, int kv_head) {
        const Tile& tile = plan.tiles[tile_index];
        const int count = gather_rows(tile, kv_head);
        with_cells(a->keys, tile_index, kv_head, [&](auto keys) {
            score(reading.scores.data(), reading.queries.data(), keys, count, tile.size,
                  a->keys.width, unpacked);
        });
        scores_to_weights(tile);
        const Reader* readers = plan.readers.data() + tile.readers.begin;
        const bool masked = std::any_of(readers, readers + tile.readers.size(),
                                        [](const Reader& reader) { return reader.mask; });
        with_cells(a->values, tile_index, kv_head, [&](auto values) {
            weigh(reading.sums.data(), reading.scores.data(), values, count, tile.size,
                  a->values.width, masked, unpacked);
        });
    }

    void merge(int row, const Job& other) { softmaxes[row].merge(other.softmaxes[row]); }

    void finish(int row) const {
        const auto [query, head] = locate(row);
        float* output = a->output + (size_t(query) * a->heads + head) * a->values.width;
        softmaxes[row].finish(output, a->sinks ? a->sinks + head : nullptr);
    }

private:
    // The rows that read the current tile.
    struct Reading {
        std::vector<const float*> queries;
        std::vector<float*> scores, sums;
        std::vector<Softmax*> softmaxes;

        void resize(int count) {
            queries.resize(count);
            scores.resize(count);
            sums.resize(count);
            softmaxes.resize(count);
        }
    };

    const Attention* a;
    Range queries, kv_heads;
    int group;                       // query heads for each K/V head
    std::vector<Softmax> softmaxes;  // [K/V head][query][head of the group]
    Reading reading;
    float *scaled_queries, *unpacked;
    Scratch query_scratch, sum_scratch, score_scratch, tile_scratch;

    // A row's query and head.
    std::pair<int, int> locate(int row) const {
        const int kv_head = kv_heads.begin + row / group / queries.size();
        return {queries.begin + row / group % queries.size(), kv_head * group + row % group};
    }

    void scale_query(int row) {
        const auto [query, head] = locate(row);
        const auto* from = reinterpret_cast<const float*>(
            a->queries + query / a->tokens * a->slice_stride + query % a->tokens * a->token_stride +
            head * a->head_stride);
        float* to = scaled_queries + size_t(row) * a->keys.width;
        const float scale = a->scale * LOG2_E;
        for (int i = 0; i < a->keys.width; i += LANES) store(to + i, load(from + i) * scale);
    }

    int gather_rows(const Tile& tile, int kv_head) {
        int count = 0;
        for (int r = tile.readers.begin; r < tile.readers.end; r++) {
            const int query = (kv_head - kv_heads.begin) * queries.size() + plan.readers[r].query;
            for (int row = query * group; row < (query + 1) * group; row++, count++) {
                reading.queries[count] = scaled_queries + size_t(row) * a->keys.width;
                reading.sums[count] = softmaxes[row].sum;
                reading.softmaxes[count] = &softmaxes[row];
            }
        }
        return count;
    }

    void scores_to_weights(const Tile& tile) {
        uint16_t padded[TILE] = {};
        for (int r = 0; r < tile.readers.size(); r++) {
            const uint16_t* mask = plan.readers[tile.readers.begin + r].mask;
            if (tile.size < TILE) {
                for (int i = 0; i < tile.size; i++) padded[i] = mask ? mask[i] : 0;
                std::fill(padded + tile.size, padded + TILE, HIDDEN);
                mask = padded;
            }
            for (int i = r * group; i < (r + 1) * group; i++) {
                reading.softmaxes[i]->add_scores(reading.scores[i], mask, a->soft_cap);
            }
        }
    }

    // Calls `work` with one head of a tile. What follows it is the next head, or the next tile.
    template <class Work>
    void with_cells(const Cache& cache, size_t tile, int kv_head, const Work& work) const {
        const char *now[TILE], *next[TILE];
        find_cells(now, cache, plan.tiles[tile], kv_head);
        if (kv_head + 1 < kv_heads.end) {
            find_cells(next, cache, plan.tiles[tile], kv_head + 1);
        } else {
            const size_t following = std::min(tile + 1, plan.tiles.size() - 1);
            find_cells(next, cache, plan.tiles[following], kv_heads.begin);
        }
        if (cache.format == Format::F16) {
            work(Cells<Format::F16>{now, next});
        } else {
            work(Cells<Format::Q8_0>{now, next});
        }
    }
};

// Decoding is bound by memory, so each thread reads a run of the cache for all the queries. The
// runs are equal in cost, and are cut between heads so that one tile can occupy many threads.
void divide_cells(const Attention& a, const Thread& thread, Job& job) {
    job.start(a, {0, a.slices * a.tokens}, {0, a.kv_heads});
    const auto cost = [&](const Tile& tile) {
        return int64_t(tile.size) * (READING_COST + tile.readers.size() * a.heads / a.kv_heads);
    };
    int64_t all = 0, before = 0;
    for (const Tile& tile : job.plan.tiles) all += cost(tile) * a.kv_heads;
    const int64_t begin = all * thread.index / thread.count;
    const int64_t end = all * (thread.index + 1) / thread.count;
    for (size_t tile = 0; tile < job.plan.tiles.size() && before < end; tile++) {
        const int64_t each = cost(job.plan.tiles[tile]);
        for (int kv_head = 0; kv_head < a.kv_heads; kv_head++, before += each) {
            if (begin <= before && before < end) job.read(tile, kv_head);
        }
    }

    thread.barrier(thread.barrier_argument);
    const int last = job.rows() * (thread.index + 1) / thread.count;
    for (int row = job.rows() * thread.index / thread.count; row < last; row++) {
        for (int other = 0; other < thread.count; other++) {
            if (other != thread.index) job.merge(row, *static_cast<Job*>(thread.shared[other]));
        }
        job.finish(row);
    }
}

// Prefill is bound by arithmetic, so each job is a block of queries with one K/V head. The last
// queries see the most cells, so they go first and the threads end together.
void divide_queries(const Attention& a, const Thread& thread, Job& job) {
    const int queries = a.slices * a.tokens, group = a.heads / a.kv_heads;
    const int for_four_jobs_each = queries * a.heads / (4 * thread.count);
    const int rows = std::clamp(for_four_jobs_each, LEAST_JOB_ROWS, MOST_JOB_ROWS);
    const int block = std::max(1, rows / group), jobs = (queries + block - 1) / block * a.kv_heads;

    job.jobs_taken = thread.count;
    thread.barrier(thread.barrier_argument);
    std::atomic<int>& taken = static_cast<Job*>(thread.shared[0])->jobs_taken;
    for (int number = thread.index; number < jobs; number = taken++) {
        const int end = queries - number / a.kv_heads * block, kv_head = number % a.kv_heads;
        job.start(a, {std::max(0, end - block), end}, {kv_head, kv_head + 1});
        for (size_t tile = 0; tile < job.plan.tiles.size(); tile++) job.read(tile, kv_head);
        for (int row = 0; row < job.rows(); row++) job.finish(row);
    }
}

}  // namespace

void attend(const Attention& attention, const Thread& thread) {
    thread_local Job job;
    thread.shared[thread.index] = &job;
    if (attention.slices * attention.tokens <= FEW_QUERIES) {
        divide_cells(attention, thread, job);
    } else {
        divide_queries(attention, thread, job);
    }
}

}  // namespace layaway
#endif
