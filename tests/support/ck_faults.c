/* The example model with one function replaced, chosen with -D. */

#if defined CRASH || defined DAMAGE_CANARY
#define ck_model_decode sound_decode
#elif defined MISSING_SYMBOL
#define ck_model_verify_canaries misnamed
#elif defined NEWER_INTERFACE || defined NO_CONFIG
#define ck_model_get_config sound_get_config
#elif defined NO_MEMORY
#define ck_model_create sound_create
#elif defined ROW_PER_TOKEN
#define ck_model_forward sound_forward
#endif

#include "llama.c"

#undef ck_model_create
#undef ck_model_decode
#undef ck_model_forward
#undef ck_model_get_config

#include <signal.h>

enum { TRIGGER = 3 + '~' };

#if defined CRASH
void ck_model_decode(void *model, const int *token, int token_index) {
    if (*token == TRIGGER) {
        signal(SIGSEGV, SIG_DFL);
        raise(SIGSEGV);
    }
    sound_decode(model, token, token_index);
}

#elif defined DAMAGE_CANARY
void ck_model_decode(void *model, const int *token, int token_index) {
    sound_decode(model, token, token_index);
    if (*token == TRIGGER) ((Model *)model)->after_logits = 0;
}

#elif defined NEWER_INTERFACE
int ck_model_init(const char *weights) { return weights == NULL; }

/* Any call into such a library is a mistake. */
const CKModelConfig *ck_model_get_config(void) { abort(); }

#elif defined NO_CONFIG
const CKModelConfig *ck_model_get_config(void) { return NULL; }

#elif defined NO_MEMORY
void *ck_model_create(void) { return NULL; }

#elif defined ROW_PER_TOKEN
/* No fault, but the interface's other reading: row 0 is then the first token's. */
void ck_model_forward(void *model, const int *tokens, int num_tokens) {
    sound_forward(model, tokens, num_tokens);
    ck_model_decode(model, tokens, 0);
}
#endif
