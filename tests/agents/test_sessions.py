"""The real Codex and opencode, set up by `layaway connect`, work through scripted sessions.

Each reply calls for the next step's file to be printed, and that file scripts the next reply. So a
session reaches its end only if every call ran and its output came back in the prompt.
"""

import json
import os
import re
import subprocess
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.stack import LAYAWAY

BIN = Path(__file__).parent / "node_modules/.bin"
TURNS = 10
DYING_TURN = 5


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Agent:
    def __init__(self, stack, folder, model):
        self.project, self.home = folder / "project", folder / "home"
        self.notes = self.project / "notes.txt"
        for each in (self.project, self.home, folder / "tmp"):
            each.mkdir()
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.home),
            "PWD": str(self.project),
            "TMPDIR": str(folder / "tmp"),
            "LAYAWAY_API_KEY": "dummy",
        }
        command = [LAYAWAY, "connect", self.name, model, "--address", stack.address]
        self.configure(subprocess.check_output(command, env=self.env, text=True))

    def run(self, prompt):
        return subprocess.run(
            [BIN / self.name, *self.arguments],
            cwd=self.project,
            env=self.env,
            input=prompt,
            capture_output=True,
            text=True,
            timeout=240,
        )

    def write_settings(self, name, text):
        (self.home / name).parent.mkdir(parents=True)
        (self.home / name).write_text(text)


class Codex(Agent):
    name = "codex"
    arguments = ("exec", "--skip-git-repo-check", "--sandbox", "workspace-write")

    def configure(self, settings):
        quiet = "check_for_update_on_startup = false\nanalytics.enabled = false\n"
        self.write_settings(".codex/config.toml", quiet + settings)

    def shell(self, command):
        return call("exec_command", cmd=command, login=False)

    def edit(self, old, new):
        """The first call is to a tool in a namespace."""
        return call("goals__get_goal") + "\n" + self.shell(f"sed -i s/{old}/{new}/ notes.txt")


class PatchingCodex(Codex):
    def edit(self, old, new):
        patch = f"*** Begin Patch\n*** Update File: notes.txt\n@@\n-{old}\n+{new}\n*** End Patch\n"
        return call("apply_patch", input=patch)


class Opencode(Agent):
    name = "opencode"
    arguments = ("run", "--pure", "--title", "test")

    def configure(self, settings):
        # It has no sandbox, and a model that has lost its script writes random calls. Nobody is
        # there to be asked, so all but the script's own are refused.
        allowed = {
            "*": "ask",
            "bash": {"*": "ask", "cat step-*.txt": "allow"},
            "edit": {"*": "ask", "*notes.txt": "allow"},
        }
        settings = json.dumps(json.loads(settings) | {"permission": allowed})
        self.write_settings(".config/opencode/opencode.json", settings)
        for feature in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE"):
            self.env[f"OPENCODE_DISABLE_{feature}"] = "1"

    def shell(self, command):
        return call("bash", command=command)

    def edit(self, old, new):
        return call("edit", filePath=str(self.notes), oldString=old, newString=new)


def script(agent):
    """Writes the steps' files, and returns the first prompt. Every third turn edits the notes."""
    agent.notes.write_text("edits-0\n")
    orders = []
    for turn in range(TURNS):
        calls = [agent.edit(f"edits-{turn // 3}", f"edits-{turn // 3 + 1}")] * (turn % 3 == 2)
        calls.append(agent.shell(f"cat step-{turn + 1}.txt"))
        reply = f"<think>Step {turn} is next.</think>On it.\n" + "\n".join(calls)
        orders.append("die(60) " * (turn == DYING_TURN) + f"say({reply})")
    orders.append("say(All done.)")
    for turn, order in enumerate(orders):
        (agent.project / f"step-{turn}.txt").write_text(order)
    return f"say({agent.shell('cat step-0.txt')})"


def log_lines(stack, start, service):
    lines = [json.loads(line) for line in stack.log[start:].splitlines() if line.startswith("{")]
    return [line for line in lines if line["service"].startswith(service)]


def cached_shares(lines):
    """For each request after the first, the share of the prompt before it that was reused.

    A reply that moves is logged by each worker that wrote part of it. The least share counts.
    """
    requests = defaultdict(list)
    for line in lines:
        if "reused" in line:
            requests[line["request_id"]].append(line)
    return {
        parts[0]["request_id"]: min(part["reused"] for part in parts) / before[0]["prompt"]
        for before, parts in pairwise(requests.values())
    }


@pytest.mark.parametrize(
    ("kind", "model"), [(Codex, "toy"), (PatchingCodex, "gpt-5.5"), (Opencode, "toy")]
)
def test_a_session_edits_a_file_survives_a_dead_worker_and_stays_cached(
    stack, tmp_path, kind, model
):
    agent, start = kind(stack, tmp_path, model), len(stack.log)
    (stack.folder / "died").unlink(missing_ok=True)
    done = agent.run(script(agent))

    assert done.returncode == 0, done.stderr
    assert "All done." in done.stdout, done.stderr
    assert agent.notes.read_text() == "edits-3\n"
    failovers = [it for it in log_lines(stack, start, "router") if "which died" in it["message"]]
    assert len(failovers) == 1
    shares = cached_shares(log_lines(stack, start, "worker"))
    del shares[failovers[0]["request_id"]]
    assert len(shares) == TURNS
    assert min(shares.values()) >= 0.98, shares


def test_codex_recognises_an_overflow(stack, tmp_path):
    done = Codex(stack, tmp_path, "small").run("Hi")
    assert "ran out of room in the model's context window" in done.stderr


def test_opencode_compacts_after_an_overflow(stack, tmp_path):
    """Its second request asks for a summary, with no tools. Here that doesn't fit either."""
    done = Opencode(stack, tmp_path, "small").run("Hi")
    first, *later = map(int, re.findall(r"the prompt has (\d+) tokens", done.stderr))
    assert later and later[-1] < first / 2, done.stderr
