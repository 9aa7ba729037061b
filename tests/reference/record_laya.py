"""Record the `laya` package's answers on the tiny checkpoints, so that `make test` needs no torch.

python -m tests.reference.record_laya
"""

import json
import tempfile

from tests.support.laya import write_tiny_checkpoint
from tests.support.laya_gate import RECORDED, TINY_VARIANTS, ask_reference


def main():
    RECORDED.mkdir(exist_ok=True)
    for name, variant in TINY_VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            replies = ask_reference(write_tiny_checkpoint(folder, **variant))
        lines = [f"{json.dumps(case)}: {json.dumps(reply)}" for case, reply in replies.items()]
        (RECORDED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
