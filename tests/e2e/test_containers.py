"""The images, built for real on a stand-in base, and run as Compose and the Helm chart would run them."""

import http.client
import json
import ssl
import subprocess

import psutil
import pytest
import tomli_w
import trustme
import yaml

from tests.e2e.chart import only, pod_of, render
from tests.e2e.images import Images
from tests.support.lab import ONLY_CROSS_ENTROPY, REPOSITORY, eventually, healths

COMPOSE = [REPOSITORY / ".e2e/compose/bin/docker-compose", "--env-file=/dev/null"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    # Layers are many small files, which a disk takes minutes to write and delete.
    subprocess.run(["mount", "--types=tmpfs", "images", folder], check=True)
    try:
        images = Images(folder)
        images.build()
        yield images
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def images(built):
    yield built
    built.stop()


def compose(**variables):
    argv = [*COMPOSE, "--profile=*", "config", "--format=json"]
    return subprocess.run(
        argv, cwd=REPOSITORY / "deploy/compose", env=variables, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def services():
    done = compose(GRAFANA_PASSWORD="chosen")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


def get(port, path, tls=None, **headers):
    """The status and the text, or None if nothing listens."""
    kind, options = (
        (http.client.HTTPSConnection, {"context": tls}) if tls else (http.client.HTTPConnection, {})
    )
    connection = kind("127.0.0.1", port, timeout=100, **options)
    try:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionRefusedError:
        return None
    finally:
        connection.close()


def until_healthy(process, log, look):
    def healthy():
        assert process.poll() is None, log.read_text()
        assert "Traceback" not in log.read_text(), log.read_text()
        answer = look()
        status = json.loads(answer[1]) if answer and answer[0] == 200 else None
        assert not status or status["health"] in ("unknown", "healthy"), status["findings"]
        return status and status["health"] == "healthy" and status

    return eventually(healthy, "a healthy verdict")


def test_compose_has_no_default_password():
    for done in (compose(), compose(GRAFANA_PASSWORD="")):
        assert done.returncode != 0
        assert "GRAFANA_PASSWORD" in done.stderr


def test_compose_mounts_what_exists_and_only_to_read(services):
    binds = [each for service in services.values() for each in service["volumes"] if each["type"] == "bind"]
    assert [
        each for each in binds if not (each["read_only"] and (REPOSITORY / each["source"]).exists())
    ] == []
    for name in ("cuda", "rocm"):
        build = services[name]["build"]
        assert (REPOSITORY / build["context"] / build["dockerfile"]).is_file()


def test_grafana_is_on_loopback_finds_its_dashboards_and_doubles_no_alert(services):
    grafana = services["grafana"]
    mounted = {each["target"]: each["source"] for each in grafana["volumes"]}
    providers = yaml.safe_load((REPOSITORY / "grafana/provisioning/dashboards/gpuwatchd.yml").read_text())
    assert mounted[providers["providers"][0]["options"]["path"]] == str(REPOSITORY / "grafana/dashboards")
    assert not {"/etc/grafana/provisioning", "/etc/grafana/provisioning/alerting"} & mounted.keys()
    assert grafana["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    address = grafana["environment"]["PROMETHEUS_URL"].removeprefix("http://")
    assert f"--web.listen-address={address}" in services["prometheus"]["command"]


def test_composes_prometheus_scrapes_the_image_and_finds_alertmanager(services, images, lab):
    def volumes(name):
        found = {}
        for each in services[name]["volumes"]:
            found[each["target"]] = each["source"] if each["type"] == "bind" else lab.folder / each["source"]
            if each["type"] == "volume":
                found[each["target"]].mkdir()
        return found

    servers = []
    for name, program in (("prometheus", "prometheus"), ("alertmanager", "prometheus-alertmanager")):
        words = services[name]["command"]
        for target, source in volumes(name).items():
            words = [word.replace(f"={target}", f"={source}") for word in words]
        servers.append(images.start([program, *words], lab.folder / f"{name}.log"))
    inside = images.container("cuda", volumes("cuda") | {"/host": lab.root.path})
    settings, log = images.settings("cuda"), lab.folder / "container.log"
    daemon = images.start(inside(*settings["Entrypoint"], *settings["Cmd"]), log)

    status = until_healthy(daemon, log, lambda: get(20835, "/api/v1/status"))
    assert (healths(status), status["environments"][0]["name"]) == ({"cpu": "healthy"}, "image")
    health_check = inside("sh", "-c", services["cuda"]["healthcheck"]["test"][1])
    assert images.run(health_check).returncode == 0
    query = "/api/v1/query?query=gpuwatchd_gpu_health"
    eventually(lambda: '"gpu":"cpu"' in (get(9090, query) or (0, ""))[1], "a scrape")
    assert "127.0.0.1:9093" in get(9090, "/api/v1/alertmanagers")[1]
    assert get(9093, "/-/ready")[0] == 200
    pids = {server.pid for server in servers}
    sockets = [each for each in psutil.net_connections() if each.pid in pids and not each.raddr]
    assert sorted(each.laddr for each in sockets) == [("127.0.0.1", 9090), ("127.0.0.1", 9093)]

    images.stop()
    assert images.run(health_check).returncode != 0


def test_the_charts_pod_verifies_a_gpu_behind_tls_and_a_token(images, lab):
    card = lab.add_amd()
    lab.save()
    environment = {"name": "image", "python": "python3", "env": lab.python.variables}
    documents = render(
        vendor="amd",
        address="127.0.0.1",
        config=tomli_w.dumps({"silence": ONLY_CROSS_ENTROPY, "environment": [environment]}),
        tls={"secretName": "tls", "verifyClients": True},
        token={"secretName": "token"},
    )
    authority = trustme.CA()
    server = authority.issue_cert("127.0.0.1")
    contents = {
        "config": only(documents, "ConfigMap")["data"],
        "token": {"token": "sesame"},
        "tls": {
            "ca.crt": authority.cert_pem.bytes().decode(),
            "tls.crt": server.cert_chain_pems[0].bytes().decode(),
            "tls.key": server.private_key_pem.bytes().decode(),
        },
    }
    [container] = pod_of(documents)["spec"]["containers"]
    doubles = REPOSITORY / "tests/support/doubles"
    volumes = {doubles: doubles, lab.folder: lab.folder}
    for mount in container["volumeMounts"]:
        folder = volumes[mount["mountPath"]] = lab.folder / mount["name"]
        folder.mkdir()
        for name, text in contents.get(mount["name"], {}).items():
            (folder / name).write_text(text)
    inside = images.container("rocm", volumes | {"/host": lab.root.path})
    log = lab.folder / "container.log"
    daemon = images.start(inside(*images.settings("rocm")["Entrypoint"], *container["args"]), log)
    kubelet, scraper = ssl.create_default_context(), ssl.create_default_context()
    for context in (kubelet, scraper):
        authority.configure_trust(context)
    authority.issue_cert("prometheus").configure_cert(scraper)
    port = container["ports"][0]["containerPort"]

    status = until_healthy(
        daemon, log, lambda: get(port, "/api/v1/status", scraper, Authorization="Bearer sesame")
    )
    assert healths(status) == {card.id: "healthy"}
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        request = container[probe]["httpGet"]
        assert (request["scheme"], get(port, request["path"], kubelet)[0]) == ("HTTPS", 200)
    assert get(port, "/metrics", scraper)[0] == 401
    assert get(port, "/metrics", kubelet, Authorization="Bearer sesame")[0] in (401, 403)
    assert "the driver is closed" in images.run(inside("gpuwatchd", "pause")).stdout
    assert (lab.folder / "state/state.db").exists()
