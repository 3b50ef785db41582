"""Running Helm on deploy/helm/gpuwatchd."""

import json
import subprocess

import yaml

from tests.support.lab import REPOSITORY

TOOLS = REPOSITORY / ".e2e/kubernetes/bin"
CHART = REPOSITORY / "deploy/helm/gpuwatchd"
REQUIRED = {"vendor": "nvidia", "image": {"repository": "registry.test/gpuwatchd", "tag": "1"}}


def helm(*words, variables=None, **values):
    argv = [TOOLS / "helm", *words, "--values=-"]
    given = json.dumps(REQUIRED | values)
    return subprocess.run(argv, input=given, env=variables, capture_output=True, text=True, timeout=200)


def render(chart=CHART, **values):
    done = helm("template", "gpuwatchd", chart, **values)
    assert done.returncode == 0, done.stderr
    return [document for document in yaml.safe_load_all(done.stdout) if document]


def only(documents, kind):
    [document] = [each for each in documents if each["kind"] == kind]
    return document


def pod_of(documents):
    return only(documents, "DaemonSet")["spec"]["template"]
