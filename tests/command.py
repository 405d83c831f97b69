"""The `snapserve` command and its gateway, used as a user would."""

import contextlib
import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.conftest import STARTING_ENVIRONMENT

_SET_BY_IMPORTS = ("TORCHINDUCTOR_", "PYTORCH_", "TRITON_", "TILELANG_", "AITER_", "LD_LIBRARY_PATH", "RAY_CLIENT_MODE")


def _environment_without_imports():
    """A test that imports vLLM gains variables. With them, a process image that another test built would not fit."""
    current = {name: value for name, value in os.environ.items() if not name.startswith(_SET_BY_IMPORTS)}
    return current | {name: value for name, value in STARTING_ENVIRONMENT.items() if name.startswith(_SET_BY_IMPORTS)}


class Command:
    def __init__(self, home, program=(sys.executable, "-m", "snapserve"), folder=None):
        self.home, self.program, self.folder = home, list(program), folder
        self.environment = _environment_without_imports() | {"SNAPSERVE_HOME": str(home)}

    def start(self, *words):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*self.program, *map(str, words)], env=self.environment, cwd=self.folder, **pipes)

    def __call__(self, *words, code=0):
        with self.start(*words) as process:
            out, err = process.communicate()
        assert process.returncode == code, err + self._log_tails()
        assert "Traceback" not in err
        return subprocess.CompletedProcess(words, code, out, err)

    def confined(self, setup):
        """The same command as a user without rights, after root has run `setup` in a mount namespace of its own."""
        script = f'set -e; {setup}; exec unshare --map-user=1000 --map-group=1000 "$@"'
        other = Command(self.home, ["unshare", "--mount", "--map-root-user", "bash", "-c", script, "_", *self.program])
        other.environment = dict(self.environment)
        return other

    def _log_tails(self):
        return "".join(f"\n{log.name}:\n{log.read_text()[-3000:]}" for log in self.home.glob("run/*/logs/*.log"))

    def json(self, command, *words, code=0):
        return json.loads(self(command, "--json", *words, code=code).stdout)

    def processes(self):
        """Everything alive that was started for this store."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                mine = process.environ().get("SNAPSERVE_HOME") == str(self.home) and process.pid != os.getpid()
                found += [process] if mine and not _is_sandboxed(process) else []
        # A restored process shows its template's environment.
        for launcher in [process for process in found if _is_sandbox(process)]:
            with contextlib.suppress(psutil.Error):
                found += launcher.children(recursive=True)
        return [process for process in found if _is_alive(process)]


def _is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE


def _is_sandbox(process):
    with contextlib.suppress(psutil.Error):
        return any(word.endswith("processes/init.py") for word in process.cmdline())


def _is_sandboxed(process):
    return any(map(_is_sandbox, process.parents()))


def write_release(folder, version):
    """First on the path, this folder makes vLLM seem to be of that release."""
    (record := folder / f"vllm-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")
    return folder


def request(url, route, body=None, key=None, headers=None):
    """The open response, whatever its status. `url` is the one that `warm` prints."""
    headers = {"Content-Type": "application/json", **(headers or {})} | (
        {"Authorization": f"Bearer {key}"} if key else {}
    )
    asked = urllib.request.Request(url.removesuffix("/v1") + route, body and json.dumps(body).encode(), headers)
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(asked, timeout=120)
    except urllib.error.HTTPError as error:
        return error


def ask(url, route, body=None, key=None):
    with request(url, route, body, key) as response:
        assert response.status == 200, response.read()
        return json.load(response)


def status(url, route, body=None, key=None):
    with request(url, route, body, key) as response:
        return response.status


def tokens(url, model, prompt, key=None):
    body = {"model": model, "prompt": prompt, "max_tokens": 12, "temperature": 0, "return_token_ids": True}
    return ask(url, "/v1/completions", body | {"ignore_eos": True}, key)["choices"][0]["token_ids"]


def samples(page):
    """Our own metrics, by name and label values."""
    found = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
    return {
        (sample.name.removeprefix("snapserve_"), *dict(sorted(sample.labels.items())).values()): sample.value
        for sample in found
        if sample.name.startswith("snapserve_")
    }


def metrics(url):
    with request(url, "/metrics") as page:
        return samples(page.read().decode())


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)
    return result
