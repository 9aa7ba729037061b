# Compiles a Llama-architecture model into $(OUT), with a layaway.toml that serves it.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
CONTEXT ?= 2048
OUT ?= build
PYTHON ?= ../../../.venv/bin/python
CFLAGS ?= -O3 -march=native

.PHONY: model
model:
	"$(PYTHON)" export.py "$(MODEL)" "$(OUT)" --context $(CONTEXT)
	$(CC) $(CFLAGS) -std=c11 -Wall -Wextra -fopenmp-simd -shared -fPIC -I"$(OUT)" llama.c -o "$(OUT)/libmodel.so" -lm
