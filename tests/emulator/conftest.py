import json

import pytest

from tests.support.emulator import MODEL, Emulator


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    """One process for all the tests. A test that leaves a mark takes a replica of its own."""
    alike = {"model": MODEL, "served_as": "m", "gpu": "H100"}
    pools = [
        {"name": "main", **alike, "replicas": 12},
        {"name": "short", **alike, "engine_args": {"max-model-len": 512}},
        {"name": "serial", **alike, "engine": "ollama"},
        {"name": "tight", **alike, "engine_args": {"num-gpu-blocks-override": 8}},
    ]
    file = tmp_path_factory.mktemp("emulator") / "fleet.yaml"
    file.write_text(json.dumps({"pools": pools}))
    with Emulator("--config", file, "--speed", 20) as emulator:
        emulator.unused = (emulator.replicas[f"main-{number}"] for number in range(1, 12))
        yield emulator


@pytest.fixture
def replica(fleet):
    return fleet.replicas["main-0"]


@pytest.fixture
def fresh(fleet):
    return next(fleet.unused)
