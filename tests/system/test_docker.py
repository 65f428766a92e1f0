"""docker/ without an engine: Compose reads the file, and its commands run here as processes.

Only addresses and paths are changed, to loopback, free ports and a temporary folder.
"""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import fusery as fy
from tests import servers, tools
from tests.networks import affine, check_affine

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def services():
    command = [tools.find("docker-compose"), "-f", ROOT / "docker/compose.yaml", "config"]
    text = subprocess.check_output([*command, "--format", "json"], env={"PATH": os.defpath})
    return json.loads(text)["services"]


def instructions(service):
    """The last of each kind in the stage that a service is built from."""
    if "build" not in service:
        return {}
    build = service["build"]
    text = Path(build["context"], build["dockerfile"]).read_text().replace("\\\n", "")
    stage = text.partition(f" AS {build['target']}\n")[2].partition("\nFROM ")[0]
    return dict(line.split(" ", 1) for line in stage.splitlines() if line[:1].isupper())


def command_of(service):
    return service.get("command") or json.loads(instructions(service)["CMD"])


def check_of(service):
    if "healthcheck" in service:
        return service["healthcheck"]["test"][1:]
    return json.loads(instructions(service)["HEALTHCHECK"].partition("CMD ")[2])


def test_the_images_are_not_root_and_only_the_api_is_published(services):
    assert {name for name, service in services.items() if "ports" in service} == {"api"}
    assert services["api"]["ports"][0]["host_ip"] == "127.0.0.1"
    assert services["s3"]["volumes"][0]["target"] in command_of(services["s3"])[-1].split()
    for name in ("api", "worker", "s3"):
        assert instructions(services[name])["USER"].partition(":")[0] not in ("root", "0")


def test_the_image_is_given_every_package_and_nothing_is_ignored():
    lines = re.findall(r"^COPY (.+) \S+$", (ROOT / "docker/Dockerfile").read_text(), re.M)
    copied = set(" ".join(lines).split())
    assert {path.parts[-3] for path in ROOT.glob("*/fusery*/__init__.py")} <= copied
    assert copied == set(re.findall("^!(.+)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / name).exists() for name in copied)


class Container(servers.Server):
    def __init__(self, service, folder, changes):
        def here(word):
            pattern = "|".join(map(re.escape, changes))
            return re.sub(pattern, lambda match: changes[match[0]], word)

        programs = [Path(sys.executable), tools.find("redis-server"), tools.find("minio")]
        settings = {name: here(value) for name, value in service.get("environment", {}).items()}
        settings["PATH"] = os.pathsep.join([*(str(p.parent) for p in programs), os.environ["PATH"]])
        settings["MINIO_CERTS_DIR"] = str(folder / "certs")
        super().__init__(map(here, command_of(service)), folder, settings)
        self.check = list(map(here, check_of(service)))

    def run(self, *command):
        environment = os.environ | self.settings
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def ready(self):
        return self.run(*self.check).returncode == 0


@pytest.mark.slow
def test_the_commands_make_a_service_that_works_and_stops_cleanly(services, tmp_path):
    changes = {port: str(servers.free_port()) for port in ("6379", "8000", "9000")}
    changes |= {"0.0.0.0": "127.0.0.1", "//redis:": "//127.0.0.1:", "//s3:": "//127.0.0.1:"}
    changes |= {"/data": f"{tmp_path}/data", "/tmp/": f"{tmp_path}/"}
    parts = {name: Container(each, tmp_path, changes) for name, each in services.items()}
    assert not any(part.ready() for part in parts.values())
    with ExitStack() as running:
        for name in services["api"]["depends_on"]:
            running.enter_context(parts[name])
        made = parts["api"].run("fusery", "token", "create", "admin", "--role", "admin")
        assert made.returncode == 0, made.stderr
        for name in ("api", "worker"):
            running.enter_context(parts[name])

        client = fy.Client(f"http://127.0.0.1:{changes['8000']}", made.stdout, tmp_path / "cache")
        graph = affine(5)
        client.tag("model:prod", client.compile(graph))
        check_affine(client.compile(graph), graph)
        assert client.load("model:prod").target in fy.targets.runnable()
        assert [parts[name].stop() for name in ("worker", "api")] == [0, 0]
