"""A real Ollama with a home of its own. Its models are made from local files, never pulled."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx2
import psutil

from tests.support.stack import free_ports, wait_until

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
_PROGRAM = _CACHE / "layaway/ollama/bin/ollama"

# Ollama can't run a GGUF's Jinja template, so this says the same in Go's.
GRANITE_TEMPLATE = """\
<|start_of_role|>system<|end_of_role|>You are a helpful assistant
{{- if .Tools }} with access to the following tools. You may call one or more tools to assist \
with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>
{{- range .Tools }}
{{ json . }}
{{- end }}
</tools>

For each tool call, return a json object with function name and arguments within \
<tool_call></tool_call> XML tags:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>{{ end }}.<|end_of_text|>
{{ range .Messages }}<|start_of_role|>
{{- if eq .Role "tool" }}user<|end_of_role|>
<tool_response>
{{ .Content }}
</tool_response>
{{- else }}{{ .Role }}<|end_of_role|>{{ .Content }}{{ end }}
{{- if .ToolCalls }}<tool_call>
{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{ end }}</tool_call>{{ end }}<|end_of_text|>
{{ end }}<|start_of_role|>assistant<|end_of_role|>"""


class Ollama:
    def __init__(self, home):
        self._home = home
        (port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        self._env = {"HOME": str(home), "OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1"}

    def __enter__(self):
        with (self._home / "ollama.log").open("wb") as log:
            self._popen = psutil.Popen([_PROGRAM, "serve"], env=self._env, stdout=log, stderr=log)
        wait_until(self._ready, what="Ollama")
        return self

    def __exit__(self, *error):
        self.kill()

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            self._popen.suspend()  # Listing its children takes long enough for a reply to end.
            for process in (self._popen, *self._popen.children(recursive=True)):
                process.kill()
        self._popen.wait()

    def create(self, name, gguf, template=None):
        lines = [f"FROM {gguf}", "PARAMETER num_thread 1", "PARAMETER num_ctx 512"]
        lines += [f'TEMPLATE """{template}"""'] if template else []
        modelfile = self._home / "Modelfile"
        modelfile.write_text("\n".join(lines))
        self.run("create", name, "--file", modelfile)

    def run(self, *arguments):
        subprocess.run([_PROGRAM, *arguments], env=self._env, check=True, capture_output=True)

    def _ready(self):
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{self.url}/api/version").is_success
        return False
