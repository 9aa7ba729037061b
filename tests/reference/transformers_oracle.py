"""What transformers makes of some inputs. It runs in the reference environment.

Usage: transformers_oracle.py JOBS.json OUT.npz
A job has a `name`, a `model`, and `tokens` to run, `texts` to tokenize, or `passages` to embed or,
with a `query`, to score.
"""

import json
import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)


@cache
def load(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()


@torch.no_grad()
def read_passages(source, passages, query):
    tokenizer = AutoTokenizer.from_pretrained(source)
    options = {"padding": True, "max_length": 512, "return_tensors": "pt"}
    if query:
        pairs = tokenizer([query] * len(passages), passages, truncation="only_second", **options)
        model = AutoModelForSequenceClassification.from_pretrained(source).eval()
        return {"scores": model(**pairs).logits[:, 0].numpy()}
    batch = tokenizer(passages, truncation=True, **options)
    states = AutoModel.from_pretrained(source).eval()(**batch).last_hidden_state
    sums = (states * batch["attention_mask"][..., None]).sum(1)
    return {"vectors": torch.nn.functional.normalize(sums).numpy()}


def run(job):
    if "passages" in job:
        return read_passages(job["model"], job["passages"], job.get("query"))
    if "texts" in job:
        # AutoTokenizer would rebuild a pipeline from the class name, and ignore tokenizer.json's.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(job["model"])
        return {index: tokenizer.encode(text) for index, text in enumerate(job["texts"])}
    tokens = torch.tensor([job["tokens"]])
    with torch.no_grad():
        output = load(job["model"])(tokens, labels=tokens, output_hidden_states=True)
    mean = output.hidden_states[-1][0].mean(0)
    return {
        "logits": output.logits[0].numpy(),
        "perplexity": output.loss.exp().item(),
        "embedding": (mean / mean.norm()).numpy(),
    }


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    results = {f"{job['name']}/{key}": value for job in jobs for key, value in run(job).items()}
    np.savez(sys.argv[2], **results)
