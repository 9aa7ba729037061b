"""Runs single ops in the installed llama.cpp."""

import ctypes
from contextlib import contextmanager
from ctypes import c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np
from gguf import GGMLQuantizationType as Type

from layaway.worker.libllama import cpu_library


class _Parameters(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("buffer", c_void_p), ("no_alloc", ctypes.c_bool))


@contextmanager
def stock_kernels():
    """Within it, ggml's own functions do all the work. Enter and leave between steps."""
    enabled = ctypes.c_bool.in_dll(cpu_library(), "layaway_kernels_enabled")
    enabled.value = False
    try:
        yield
    finally:
        enabled.value = True


def attend(case):
    graph = _Graph()

    def heads_outermost(tensor):
        return graph.op("permute", tensor, 0, 2, 1, 3)

    operands = [
        heads_outermost(graph.tensor(case.queries, Type.F32)),
        heads_outermost(graph.stored(case.keys)),
        heads_outermost(graph.stored(case.values)),
        None if case.mask is None else graph.tensor(case.mask[:, None], Type.F16),
    ]
    numbers = map(c_float, (case.scale, case.alibi, case.soft_cap))
    if case.cells is None:
        op = graph.op("flash_attn_ext", *operands, *numbers)
    else:
        op = graph.op(
            "flash_attn_ext_rows", *operands, graph.tensor(case.cells, Type.I32), *numbers
        )
    if case.sinks is not None:
        _call("flash_attn_ext_add_sinks", op, graph.tensor(case.sinks, Type.F32))
    return graph.compute(op, case.output_shape, case.threads)


def multiply(weights, activations, threads):
    graph = _Graph()
    op = graph.op("mul_mat", graph.stored(weights), graph.stored(activations))
    return graph.compute(op, (len(activations.data), len(weights.data)), threads)


class _Graph:
    def __init__(self):
        self._context = _call("init", _Parameters(64 << 20, None, False))

    def op(self, name, *arguments):
        return _call(name, self._context, *arguments)

    def tensor(self, array, type, shape=None):
        sizes = (c_int64 * array.ndim)(*reversed(shape or array.shape))
        tensor = self.op("new_tensor", c_int(type), array.ndim, sizes)
        ctypes.memmove(_call("get_data", tensor), array.tobytes(), array.nbytes)
        return tensor

    def stored(self, stored):
        return self.tensor(stored.data, stored.type, stored.values.shape)

    def compute(self, op, shape, threads):
        """Frees the graph. What the op doesn't write is NaN."""
        output = np.full(shape, np.nan, np.float32)
        ctypes.memmove(_call("get_data", op), output.ctypes.data, output.nbytes)
        graph = self.op("new_graph")
        _call("build_forward_expand", graph, op)
        self.op("graph_compute_with_ctx", graph, threads)
        ctypes.memmove(output.ctypes.data, _call("get_data", op), output.nbytes)
        _call("free", self._context)
        return output


def _call(name, *arguments):
    function = cpu_library()[f"ggml_{name}"]
    function.restype = c_void_p
    return c_void_p(function(*arguments))
