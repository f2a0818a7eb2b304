"""What can be checked of the container and the cluster with neither."""

import json
import re
import shlex
import subprocess
import sys

import kubernetes_validate
import pytest
import typer
import yaml

from bicrcl.errors import FOR_TRAINING
from bicrcl_export.cli.serve import app
from support import ROOT

FOLDER = ROOT / "triton_models"
DOCKERFILE = (FOLDER / "Dockerfile").read_text().replace("\\\n", " ")
MANIFESTS = {
    document["kind"]: document
    for path in sorted(FOLDER.glob("kubernetes/*.yaml"))
    for document in yaml.safe_load_all(path.read_text())
}
POD = MANIFESTS["Deployment"]["spec"]["template"]


@pytest.mark.parametrize("kind", MANIFESTS)
def test_manifests_fit_the_schema_of_kubernetes(kind):
    assert kubernetes_validate.validate(MANIFESTS[kind], "1.34", strict=True)


def test_the_manifests_agree_with_each_other():
    (container,) = POD["spec"]["containers"]
    assert MANIFESTS["Service"]["spec"]["selector"] == POD["metadata"]["labels"]
    ports = {port["name"] for port in container["ports"]}
    assert {port["targetPort"] for port in MANIFESTS["Service"]["spec"]["ports"]} <= ports
    assert {m["name"] for m in container["volumeMounts"]} == {
        v["name"] for v in POD["spec"]["volumes"]
    }
    target = MANIFESTS["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"]
    assert target == MANIFESTS["Deployment"]["metadata"]["name"]


def test_the_container_commands_are_ones_that_we_take():
    for name, *arguments in (
        json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.M)[1]),
        POD["spec"]["containers"][0]["args"],
    ):
        options = typer.main.get_command(app).make_context(name, arguments).params
        assert (name, str(options["triton"])) == ("bicrcl-serve", "/opt/tritonserver")


def test_the_dockerfile_is_pinned_and_copies_what_exists():
    assert re.search(r"^ARG TRITON_RELEASE=\d\d\.\d\d$", DOCKERFILE, re.M)
    assert "\nFROM nvcr.io/nvidia/tritonserver:${TRITON_RELEASE}-py3\n" in DOCKERFILE
    allowed = (ROOT / ".dockerignore").read_text().split()
    for line in re.findall(r"^COPY (.*)", DOCKERFILE, re.M):
        assert all((ROOT / s).exists() and f"!{s}" in allowed for s in shlex.split(line)[:-1])
    subprocess.run(["bash", "-nc", re.search(r"^RUN (.*)", DOCKERFILE, re.M)[1]], check=True)


def test_serving_and_releasing_need_none_of_the_packages_for_training():
    modules = ["cli.serve", "cli.release", "service.serve.server", "bundle.builder"]
    modules = [f"bicrcl_export.{name}" for name in modules]
    modules += ["bicrcl.cli.predict", "bicrcl.cli.evaluate", "bicrcl.evaluation.scoring"]
    script = f"import sys; sys.modules.update(dict.fromkeys({FOR_TRAINING}))\n"
    subprocess.run([sys.executable, "-c", f"{script}import {', '.join(modules)}"], check=True)
