"""llama-server, as the xllamacpp package builds it. Takes its settings as one JSON argument."""

import json
import signal
import sys

import xllamacpp


def serve(
    model,
    port,
    threads,
    slots,
    ctx,
    unified,
    ngram,
    keep_idle,
    slot_folder,
    embedding,
    projector,
    pooling,
):
    params = xllamacpp.CommonParams()
    params.embedding = embedding or bool(pooling)
    params.model.path = model
    params.port = port
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    params.n_parallel = slots
    params.n_ctx = ctx * slots
    params.kv_unified = unified
    params.cache_idle_slots = not keep_idle
    params.slot_save_path = slot_folder
    params.verbosity = 1
    params.mmproj.path = projector
    if pooling:
        params.pooling_type = getattr(xllamacpp.llama_pooling_type, f"LLAMA_POOLING_TYPE_{pooling}")
        params.n_batch = params.n_ubatch = ctx
    if ngram:
        mode = getattr(xllamacpp.common_speculative_type, f"COMMON_SPECULATIVE_TYPE_{ngram}")
        params.speculative.types = [mode]
    server = xllamacpp.Server(params)
    signal.pause()
    del server


if __name__ == "__main__":
    serve(**json.loads(sys.argv[1]))
