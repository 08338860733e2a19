"""Runs `headway emulate` as a user would, and talks to its replicas."""

import json
import subprocess

from tests.support.gateway import HEADWAY, Gateway, clean_environment

MODEL = "Qwen/Qwen3-8B"
OPENING = "[Emulated: no model wrote this.]"


def answer(tokens):
    """The first tokens of every answer, as the docs give them."""
    return (OPENING + "".join(f" {n % 1000:03d}" for n in range(9, tokens + 1)))[: 4 * tokens]


class Replica(Gateway):
    """The gateway's test client, pointed at an emulated replica."""

    def __init__(self, url):
        self.url = url

    async def complete(self, prompt="Hi", **fields):
        return await self.post({"model": "m", "prompt": prompt, **fields}, "/v1/completions")

    async def fault(self, fault):
        reply = await self.post({"fault": fault}, "/emulator/fault")
        assert reply.status == 200, reply.raw

    def is_up(self):
        try:
            return self.metric("vllm:cache_config_info") == 1
        except OSError:
            return False


class Emulator:
    def __init__(self, *flags):
        self.process = subprocess.Popen(
            [*HEADWAY, "emulate", "--port", "0", "--json", *map(str, flags)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=clean_environment(),
        )
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        self.ready = json.loads(line)
        self.replicas = {each["name"]: Replica(each["url"]) for each in self.ready["replicas"]}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        _, log = self.process.communicate(timeout=30)
        assert self.process.returncode == 0 and "Traceback" not in log, log
