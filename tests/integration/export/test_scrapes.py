"""The formats, the encodings and the selection that a scraper can ask for."""

import contextlib
import gzip

import pytest
from prometheus_client.openmetrics import parser as openmetrics
from prometheus_client.parser import text_string_to_metric_families

from gpuwatchd.export.metrics.families import exposition, family
from tests.support.steady_host import SteadyHost

# What Prometheus 2.42 and 3.0 send.
PROMETHEUS_2 = (
    "application/openmetrics-text;version=1.0.0,application/openmetrics-text;version=0.0.1;q=0.75,"
    "text/plain;version=0.0.4;q=0.5,*/*;q=0.1"
)
PROMETHEUS_3 = (
    "application/openmetrics-text;version=1.0.0;escaping=allow-utf-8;q=0.6,"
    "application/openmetrics-text;version=0.0.1;q=0.5,text/plain;version=1.0.0;escaping=allow-utf-8;q=0.4,"
    "text/plain;version=0.0.4;q=0.3,*/*;q=0.2"
)
TEXT = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with contextlib.closing(SteadyHost(tmp_path_factory.mktemp("steady"), "amd", 1)) as host:
        host.configure("probes", full=False)
        host.configure("serving", amd_rocm_names="rocm-smi")
        daemon = host.daemon()
        daemon.until_health("healthy")
        yield daemon


def scrape(daemon, query="", **headers):
    with contextlib.closing(daemon.connect()) as client:
        client.request(
            "GET", f"/metrics{query}", headers={k.replace("_", "-"): v for k, v in headers.items()}
        )
        response = client.getresponse()
        assert response.status == 200
        return response.headers, response.read()


def series(families):
    return [(each.type, sample.name, sample.labels) for each in families for sample in each.samples]


@pytest.mark.parametrize("accept", [PROMETHEUS_2, PROMETHEUS_3])
def test_prometheus_gets_the_same_series_in_compressed_openmetrics(daemon, accept):
    plain = series(text_string_to_metric_families(scrape(daemon)[1].decode()))
    headers, body = scrape(daemon, Accept=accept, Accept_Encoding="gzip")
    assert (headers["Content-Type"], headers["Content-Encoding"]) == (OPENMETRICS, "gzip")
    assert series(openmetrics.text_string_to_metric_families(gzip.decompress(body).decode())) == plain
    assert len(plain) > 300


@pytest.mark.parametrize("accept", ["", "*/*", "text/html", "text/plain;version=0.0.4", ";=;,"])
def test_any_other_client_gets_plain_text(daemon, accept):
    headers, body = scrape(daemon, Accept=accept, Accept_Encoding="br")
    assert (headers["Content-Type"], headers["Content-Encoding"]) == (TEXT, None)
    assert body.startswith(b"# HELP gpuwatchd_build_info ")
    assert b"# EOF" not in body


def test_names_select_metrics(daemon):
    query = "?name[]=gpuwatchd_gpu_health&name%5B%5D=gpuwatchd_probe_runs_total&name[]=nope&name[]=%ff"
    for accept, parse in (
        ("", text_string_to_metric_families),
        (PROMETHEUS_2, openmetrics.text_string_to_metric_families),
    ):
        found = series(parse(scrape(daemon, query, Accept=accept)[1].decode()))
        assert {name for _, name, _ in found} == {"gpuwatchd_gpu_health", "gpuwatchd_probe_runs_total"}
    assert scrape(daemon, "?name[]=nope")[1] == b""
    assert b"gpuwatchd_build_info" in scrape(daemon, "?other=1")[1]


def test_a_family_without_values_is_left_out():
    assert exposition([family("watts", "Power.", ["gpu"], [(["a"], None)])]) == b""


def test_no_series_comes_twice_and_no_label_spoils_the_scrape():
    made = family("x", "X.", ["gpu"], [([None], 1), ([""], 2), (["\udc80"], 3), (['"\\\n# EOF\n'], True)])
    for is_openmetrics, parse in (
        (False, text_string_to_metric_families),
        (True, openmetrics.text_string_to_metric_families),
    ):
        [parsed] = parse(exposition([made], openmetrics=is_openmetrics).decode())
        assert [(each.labels["gpu"], each.value) for each in parsed.samples] == [
            ("", 2),
            ("?", 3),
            ('"\\\n# EOF\n', 1),
        ]
