"""The manual's retrieval example, run as it is written."""

import json
import os
import re
import shlex
import subprocess
import sys

from tests.real_models.pulling import pull
from tests.support.stack import ROOT, Process


def test_the_example_runs_as_written(tmp_path):
    manual = (ROOT / "docs/retrieval.md").read_text()
    commands, program, curl = re.findall(r"```\w+\n(.*?)```", manual, re.DOTALL)
    *pulls, serve = map(shlex.split, commands.splitlines())
    for _, _, source in pulls:
        pull(source)

    with Process(tmp_path, *serve[1:]) as server:
        variables = os.environ | {"LAYAWAY_ADDRESS": server.address}
        printed = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
        answer = subprocess.check_output(
            curl.replace("http://127.0.0.1:8080", server.url), shell=True
        )
    assert printed.startswith("Fuel is sold")
    assert [each["index"] for each in json.loads(answer)["results"]] == [1]
