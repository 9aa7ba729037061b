/* The Llama architecture as a compiled model: float32, one thread, one allocation.
 *
 * export.py writes model_config.h, which fixes every size, and the weights file. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ck_model.h"
#include "model_config.h"

enum {
    Q_WIDTH = HEADS * HEAD_DIM,
    KV_WIDTH = KV_HEADS * HEAD_DIM,
    PAIRS = HEAD_DIM / 2,
    BLOCK = 16, /* prompt tokens that share one pass over the weights */
};

/* ---- Memory ---- */

/* The weights file is WEIGHTS_TAG, then this structure. A matrix has one row for each output. */
typedef struct {
    float attention_norm[WIDTH];
    float query[Q_WIDTH * WIDTH], key[KV_WIDTH * WIDTH], value[KV_WIDTH * WIDTH];
    float output[WIDTH * Q_WIDTH];
    float feed_forward_norm[WIDTH];
    float gate[INNER * WIDTH], up[INNER * WIDTH], down[WIDTH * INNER];
} Layer;

typedef struct {
    float embedding[(size_t)VOCAB * WIDTH];
    Layer layers[LAYERS];
    float final_norm[WIDTH];
#if !TIED_EMBEDDINGS
    float head[(size_t)VOCAB * WIDTH];
#endif
} Weights;

typedef struct {
    float cos[CONTEXT][PAIRS], sin[CONTEXT][PAIRS];
} Rope;

typedef struct {
    float keys[CONTEXT * KV_WIDTH], values[CONTEXT * KV_WIDTH];
} LayerCache;

typedef struct {
    float residual[BLOCK * WIDTH], normed[BLOCK * WIDTH], update[BLOCK * WIDTH];
    float queries[BLOCK * Q_WIDTH], attended[BLOCK * Q_WIDTH];
    float gate[BLOCK * INNER], up[BLOCK * INNER];
    float scores[CONTEXT];
} Scratch;

/* The arena. A canary follows each part, where a write past its end would land. */
typedef struct {
    Weights weights;
    uint32_t after_weights;
    Rope rope;
    uint32_t after_rope;
    LayerCache cache[LAYERS];
    uint32_t after_cache;
    Scratch scratch;
    uint32_t after_scratch;
    float logits[VOCAB];
    uint32_t after_logits;
} Model;

static const uint32_t CANARY = 0x7FC0FFEE; /* as a float it is NaN, so a stray read shows too */

/* ---- Kernels ---- */

static float dot(const float *a, const float *b, int length) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < length; i++) sum += a[i] * b[i];
    return sum;
}

static void add_scaled(float *sum, const float *x, float scale, int length) {
    for (int i = 0; i < length; i++) sum[i] += scale * x[i];
}

/* Multiplies `count` vectors by a matrix, each row of which is fetched from memory once. */
static void project(float *out, const float *in, int count, const float *matrix, int rows,
                    int columns) {
    for (size_t row = 0; row < (size_t)rows; row++)
        for (int t = 0; t < count; t++)
            out[t * rows + row] = dot(matrix + row * columns, in + t * columns, columns);
}

static void rms_norm(float *out, const float *in, int count, const float *gain) {
    for (int t = 0; t < count; t++, in += WIDTH, out += WIDTH) {
        float scale = 1 / sqrtf(dot(in, in, WIDTH) / WIDTH + NORM_EPSILON);
        for (int i = 0; i < WIDTH; i++) out[i] = in[i] * scale * gain[i];
    }
}

/* Turns element i of each head together with element i + PAIRS. */
static void rotate(float *head, int heads, const Rope *rope, int position) {
    for (int h = 0; h < heads; h++, head += HEAD_DIM)
        for (int i = 0; i < PAIRS; i++) {
            float c = rope->cos[position][i], s = rope->sin[position][i];
            float x = head[i], y = head[i + PAIRS];
            head[i] = x * c - y * s;
            head[i + PAIRS] = x * s + y * c;
        }
}

static void softmax(float *x, int length) {
    float highest = x[0], sum = 0;
    for (int i = 1; i < length; i++) highest = fmaxf(highest, x[i]);
    for (int i = 0; i < length; i++) sum += x[i] = expf(x[i] - highest);
    for (int i = 0; i < length; i++) x[i] /= sum;
}

/* One token's attention over the first `length` positions. A group of heads shares a KV head. */
static void attend(float *out, const float *query, const LayerCache *cache, int length,
                   float *scores) {
    memset(out, 0, Q_WIDTH * sizeof *out);
    for (int h = 0; h < HEADS; h++, query += HEAD_DIM, out += HEAD_DIM) {
        int shared = h / (HEADS / KV_HEADS) * HEAD_DIM;
        for (int p = 0; p < length; p++)
            scores[p] = dot(query, cache->keys + p * KV_WIDTH + shared, HEAD_DIM) / sqrtf(HEAD_DIM);
        softmax(scores, length);
        for (int p = 0; p < length; p++)
            add_scaled(out, cache->values + p * KV_WIDTH + shared, scores[p], HEAD_DIM);
    }
}

/* ---- The network ---- */

static void attention(Model *m, const Layer *layer, LayerCache *cache, int start, int count) {
    Scratch *s = &m->scratch;
    float *keys = cache->keys + start * KV_WIDTH, *values = cache->values + start * KV_WIDTH;

    rms_norm(s->normed, s->residual, count, layer->attention_norm);
    project(s->queries, s->normed, count, layer->query, Q_WIDTH, WIDTH);
    project(keys, s->normed, count, layer->key, KV_WIDTH, WIDTH);
    project(values, s->normed, count, layer->value, KV_WIDTH, WIDTH);
    for (int t = 0; t < count; t++) {
        float *query = s->queries + t * Q_WIDTH;
        rotate(query, HEADS, &m->rope, start + t);
        rotate(keys + t * KV_WIDTH, KV_HEADS, &m->rope, start + t);
        attend(s->attended + t * Q_WIDTH, query, cache, start + t + 1, s->scores);
    }
    project(s->update, s->attended, count, layer->output, WIDTH, Q_WIDTH);
    add_scaled(s->residual, s->update, 1, count * WIDTH);
}

static void feed_forward(Scratch *s, const Layer *layer, int count) {
    rms_norm(s->normed, s->residual, count, layer->feed_forward_norm);
    project(s->gate, s->normed, count, layer->gate, INNER, WIDTH);
    project(s->up, s->normed, count, layer->up, INNER, WIDTH);
    for (int i = 0; i < count * INNER; i++) s->up[i] *= s->gate[i] / (1 + expf(-s->gate[i]));
    project(s->update, s->up, count, layer->down, WIDTH, INNER);
    add_scaled(s->residual, s->update, 1, count * WIDTH);
}

/* Runs at most BLOCK tokens, the first of them at position `start`. */
static void run_block(Model *m, const int *tokens, int start, int count) {
    for (int t = 0; t < count; t++)
        memcpy(m->scratch.residual + t * WIDTH, m->weights.embedding + (size_t)tokens[t] * WIDTH,
               WIDTH * sizeof(float));
    for (int l = 0; l < LAYERS; l++) {
        attention(m, &m->weights.layers[l], &m->cache[l], start, count);
        feed_forward(&m->scratch, &m->weights.layers[l], count);
    }
}

/* The logits that follow token `t` of the last block. */
static void predict(Model *m, int t) {
#if TIED_EMBEDDINGS
    const float *head = m->weights.embedding;
#else
    const float *head = m->weights.head;
#endif
    rms_norm(m->scratch.normed, m->scratch.residual + t * WIDTH, 1, m->weights.final_norm);
    project(m->logits, m->scratch.normed, 1, head, VOCAB, WIDTH);
}

/* ---- The interface ---- */

const CKModelConfig *ck_model_get_config(void) {
    static const CKModelConfig config = {
        .embed_dim = WIDTH,
        .num_heads = HEADS,
        .num_kv_heads = KV_HEADS,
        .head_dim = HEAD_DIM,
        .intermediate_size = INNER,
        .num_layers = LAYERS,
        .vocab_size = VOCAB,
        .max_seq_len = CONTEXT,
        .total_bytes = sizeof(Model),
        .weight_bytes = sizeof(Weights),
        .activation_bytes = sizeof(Model) - sizeof(Weights),
        .model_name = MODEL_NAME,
        .model_family = "llama",
    };
    return &config;
}

void *ck_model_create(void) {
    Model *m = calloc(1, sizeof *m);
    if (!m) return NULL;
    m->after_weights = m->after_rope = m->after_cache = m->after_scratch = m->after_logits = CANARY;
    return m;
}

void ck_model_free(void *model) { free(model); }

int ck_model_load_weights(void *model, const char *path) {
    Model *m = model;
    FILE *file = fopen(path, "rb");
    if (!file) return -1;
    char tag[sizeof WEIGHTS_TAG - 1];
    int whole = fread(tag, sizeof tag, 1, file) == 1 && !memcmp(tag, WEIGHTS_TAG, sizeof tag) &&
                fread(&m->weights, sizeof m->weights, 1, file) == 1 && fgetc(file) == EOF;
    fclose(file);
    return whole ? 0 : -1;
}

void ck_model_precompute_rope(void *model) {
    static const double frequencies[PAIRS] = ROPE_FREQUENCIES;
    Model *m = model;
    for (int position = 0; position < CONTEXT; position++)
        for (int i = 0; i < PAIRS; i++) {
            m->rope.cos[position][i] = (float)cos(position * frequencies[i]);
            m->rope.sin[position][i] = (float)sin(position * frequencies[i]);
        }
}

void ck_model_forward(void *model, const int *tokens, int num_tokens) {
    for (int start = 0; start < num_tokens; start += BLOCK) {
        int left = num_tokens - start;
        run_block(model, tokens + start, start, left < BLOCK ? left : BLOCK);
        if (left <= BLOCK) predict(model, left - 1);
    }
}

void ck_model_decode(void *model, const int *token, int token_index) {
    run_block(model, token, token_index, 1);
    predict(model, 0);
}

float *ck_model_get_logits(void *model) { return ((Model *)model)->logits; }

int ck_model_verify_canaries(void *model) {
    const Model *m = model;
    return (m->after_weights != CANARY) + (m->after_rope != CANARY) + (m->after_cache != CANARY) +
           (m->after_scratch != CANARY) + (m->after_logits != CANARY);
}

void *ck_model_get_base(void *model) { return model; }

size_t ck_model_get_total_bytes(void *model) {
    (void)model;
    return sizeof(Model);
}
