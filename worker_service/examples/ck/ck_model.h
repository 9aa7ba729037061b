/* The functions that the `ck` backend needs of a compiled model. The names and layouts are those
 * of C-Kernel-Engine's generic model interface. */
#ifndef CK_MODEL_H
#define CK_MODEL_H

#include <stddef.h>

typedef struct {
    int embed_dim;
    int num_heads;
    int num_kv_heads;
    int head_dim;
    int intermediate_size;
    int num_layers;
    int vocab_size;
    int max_seq_len;
    size_t total_bytes; /* all that ck_model_create allocates */
    size_t weight_bytes;
    size_t activation_bytes;
    const char *model_name;
    const char *model_family;
} CKModelConfig;

/* Needs no handle, so a model can be refused before anything is allocated. */
const CKModelConfig *ck_model_get_config(void);

/* A handle holds the weights and one sequence. NULL if there is no memory for it. */
void *ck_model_create(void);
void ck_model_free(void *model);

/* 0, or -1 if the file isn't this model's. Its format is the library's own affair. */
int ck_model_load_weights(void *model, const char *path);

/* Comes before the first token, and again each time the model is activated. */
void ck_model_precompute_rope(void *model);

/* Puts tokens at the positions from 0 on. The backend never reads the logits that it leaves. */
void ck_model_forward(void *model, const int *tokens, int num_tokens);

/* Puts one token at a position, which may have been used before, and attends to those below it. */
void ck_model_decode(void *model, const int *token, int token_index);

/* vocab_size floats, for the token last decoded. */
float *ck_model_get_logits(void *model);

/* How many of the guard words between buffers have been overwritten. */
int ck_model_verify_canaries(void *model);

void *ck_model_get_base(void *model);
size_t ck_model_get_total_bytes(void *model);

#endif
