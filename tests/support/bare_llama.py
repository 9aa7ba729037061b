"""llama.cpp with nothing of ours around it, to check files and other backends against."""

import ctypes
import os

import llama_cpp
import numpy as np


class Bare:
    def __init__(self, path, context=512, embeddings=False):
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = 0
        self.model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        assert self.model, f"llama.cpp can't load {path}"
        self.vocab = llama_cpp.llama_model_get_vocab(self.model)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = context
        params.n_threads = params.n_threads_batch = 1
        params.embeddings = embeddings
        # A float32 cache, so that only the weights' precision is compared.
        params.type_k = params.type_v = llama_cpp.GGML_TYPE_F32
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self.context = llama_cpp.llama_init_from_model(self.model, params)
        assert self.context

    def __enter__(self):
        return self

    def __exit__(self, *error):
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)

    def tokenize(self, text):
        data = text.encode()
        ids = (llama_cpp.llama_token * (len(data) + 2))()
        count = llama_cpp.llama_tokenize(self.vocab, data, len(data), ids, len(ids), True, True)
        return ids[:count]

    def ends_reply(self, token):
        return llama_cpp.llama_vocab_is_eog(self.vocab, token)

    def logits(self, tokens):
        """One row for each token, from an empty cache."""
        self._decode(tokens)
        shape = (len(tokens), llama_cpp.llama_vocab_n_tokens(self.vocab))
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), shape).copy()

    def embedding(self, tokens, width=None):
        self._decode(tokens)
        pooled = llama_cpp.llama_get_embeddings_seq(self.context, 0)
        return np.ctypeslib.as_array(
            pooled, (width or llama_cpp.llama_model_n_embd(self.model),)
        ).copy()

    def _decode(self, tokens):
        if memory := llama_cpp.llama_get_memory(self.context):
            llama_cpp.llama_memory_clear(memory, True)
        ids = (llama_cpp.llama_token * len(tokens))(*tokens)
        batch = llama_cpp.llama_batch_get_one(ids, len(tokens))
        batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        assert llama_cpp.llama_decode(self.context, batch) == 0

    def logits_with_images(self, projector, parts, more_ids=()):
        """After texts and arrays of pixels, as mtmd's own helper evaluates them, and more ids."""
        from llama_cpp import mtmd_cpp as mtmd

        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.n_threads, params.warmup = False, 1, False
        seeing = mtmd.mtmd_init_from_file(os.fsencode(projector), self.model, params)
        byte_pointer = ctypes.POINTER(ctypes.c_uint8)
        bitmaps = [
            mtmd.mtmd_bitmap_init(each.shape[1], each.shape[0], each.ctypes.data_as(byte_pointer))
            for each in parts
            if not isinstance(each, str)
        ]
        text = "".join(each if isinstance(each, str) else "<__media__>" for each in parts).encode()
        given, chunks = (
            mtmd.mtmd_input_text(text, len(text), True, True),
            mtmd.mtmd_input_chunks_init(),
        )
        listed = (ctypes.c_void_p * len(bitmaps))(*bitmaps)
        assert mtmd.mtmd_tokenize(seeing, chunks, given, listed, len(bitmaps)) == 0
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), True)
        end = llama_cpp.llama_pos()
        assert not mtmd.mtmd_helper_eval_chunks(seeing, self.context, chunks, 0, 0, 512, True, end)
        mtmd.mtmd_free(seeing)
        if more_ids:
            ids = (llama_cpp.llama_token * len(more_ids))(*more_ids)
            assert not llama_cpp.llama_decode(
                self.context, llama_cpp.llama_batch_get_one(ids, len(ids))
            )
        shape = (llama_cpp.llama_vocab_n_tokens(self.vocab),)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.context, -1), shape).copy()
