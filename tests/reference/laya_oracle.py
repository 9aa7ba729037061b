"""What the `laya` package answers. Runs in the reference environment, which has torch.

python laya_oracle.py CHECKPOINT < cases.json > outputs.json
"""

import contextlib
import json
import sys

import laya
import torch


def observe(agent, case):
    """The package's reply to one case, with each question's tokens and unrounded logits."""
    seen = {}
    hook = agent.model.register_forward_hook(
        lambda _model, inputs, outputs: seen.update(inputs=inputs, outputs=outputs)
    )
    reply = agent.system_one(**case)
    hook.remove()
    ids, is_token, _, is_option, *_ = seen["inputs"]
    logits, act_logits = seen["outputs"]
    for row, answer in enumerate(reply["answers"].values()):
        answer["ids"] = " ".join(map(str, ids[row][is_token[row].bool()].tolist()))
        answer["logits"] = logits[row][is_option[row]].tolist()
        answer["act_logits"] = act_logits[row].tolist()
    return reply


def main():
    cases = json.load(sys.stdin)
    with contextlib.redirect_stdout(sys.stderr), torch.inference_mode():
        agent = laya.load(sys.argv[1], device="cpu")
        replies = {name: observe(agent, case) for name, case in cases.items()}
    json.dump(replies, sys.stdout)


if __name__ == "__main__":
    main()
