"""The generated files, and what can be said of them without a Grafana server."""

import itertools
import json
import re
import shutil
import subprocess
import sys

import pytest

from grafana.alerting import managed_rules
from tests.support.lab import REPOSITORY
from tests.support.monitoring_files import ALERTS, DASHBOARDS, GRAFANA, PROMETHEUS, load, panels

MANAGED = GRAFANA / "provisioning/alerting/gpuwatchd.yml"
each_dashboard = pytest.mark.parametrize("dashboard", DASHBOARDS.values(), ids=DASHBOARDS)


def rules_in(path):
    return [rule for group in load(path)["groups"] for rule in group["rules"]]


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
@pytest.mark.skipif(sys.version_info < (3, 11), reason="the foundation SDK needs Python 3.11")
def test_the_committed_files_are_current():
    from grafana.files import generated

    committed = [*GRAFANA.glob("dashboards/*"), MANAGED]
    assert {path: path.read_text() for path in committed} == generated(), "run `python -m grafana`"


@each_dashboard
def test_panels_tile_the_page(dashboard):
    boxes = [panel["gridPos"] for panel in dashboard["panels"]]
    cells = [
        cell
        for box in boxes
        for cell in itertools.product(
            range(box["x"], box["x"] + box["w"]), range(box["y"], box["y"] + box["h"])
        )
    ]
    height = max(box["y"] + box["h"] for box in boxes)
    assert sorted(cells) == list(itertools.product(range(24), range(height)))
    assert len({panel["id"] for panel in dashboard["panels"]}) == len(boxes)


@each_dashboard
def test_every_query_follows_the_data_source_variable(dashboard):
    targets = [target for panel in panels(dashboard) for target in panel["targets"]]
    chooser, *variables = dashboard["templating"]["list"]
    users = (*panels(dashboard), *targets, *variables, *dashboard["annotations"]["list"])
    assert (chooser["type"], {each["datasource"]["uid"] for each in users}) == (
        "datasource",
        {"${datasource}"},
    )


@each_dashboard
def test_every_variable_and_link_leads_somewhere(dashboard):
    def variables(board):
        return {variable["name"] for variable in board["templating"]["list"]}

    text = json.dumps(dashboard)
    assert set(re.findall(r"\$\{?([a-z]\w*)", text)) == variables(dashboard)
    by_uid = {board["uid"]: board for board in DASHBOARDS.values()}
    for uid, variable in re.findall(r"/d/([\w-]+)\?var-(\w+)", text):
        assert variable in variables(by_uid[uid])
    (link,) = dashboard["links"]
    assert all(link["tags"] == board["tags"] for board in DASHBOARDS.values())


def test_grafanas_rules_are_prometheuss_on_the_provisioned_data_source():
    (source,) = load(GRAFANA / "provisioning/datasources/gpuwatchd.yml")["datasources"]
    rules = rules_in(MANAGED)
    assert [rule["title"] for rule in rules] == list(ALERTS)
    for rule in rules:
        query, original = rule["data"][0], ALERTS[rule["title"]]
        assert (query["datasourceUid"], query["model"]["expr"].split()) == (
            source["uid"],
            original["expr"].split(),
        )
        assert (rule["for"], rule["labels"]) == (original.get("for", "0s"), original["labels"])
        assert re.fullmatch(r"[\w-]{1,40}", rule["uid"])
    assert "$" not in MANAGED.read_text()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"keep_firing_for": "5m"}, "keep_firing_for would be lost"),
        ({"annotations": {"a": "{{ $externalURL }}"}}, "only"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(change, complaint):
    with pytest.raises(ValueError, match=f"GpuwatchdDown: {complaint}"):
        managed_rules({"groups": [{"name": "ours", "rules": [ALERTS["GpuwatchdDown"] | change]}]})


def test_the_documented_command_moves_every_runbook_link(tmp_path):
    files = [PROMETHEUS / "rules/alerts.yml", MANAGED]
    copies = [tmp_path / path.relative_to(REPOSITORY) for path in files]
    for path, copy in zip(files, copies, strict=True):
        copy.parent.mkdir(parents=True)
        shutil.copy(path, copy)
    (command,) = re.findall(r"^sed -i .*$", (REPOSITORY / "docs/alerts.md").read_text(), re.MULTILINE)
    subprocess.run(f"DOCS=https://wiki.example/gpu; {command}", shell=True, check=True, cwd=tmp_path)
    links = [rule["annotations"]["runbook_url"] for copy in copies for rule in rules_in(copy)]
    assert {link.split("#")[0] for link in links} == {
        f"https://wiki.example/gpu/{page}.md" for page in ("alerts", "runbook")
    }
