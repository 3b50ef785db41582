"""What the three dashboards share: variables, links, annotations and the grid."""

import itertools
from collections.abc import Sequence

from grafana_foundation_sdk.builders import dashboard, prometheus
from grafana_foundation_sdk.models import dashboard as model

from grafana.panels import DATASOURCE, Panel

FLEET, HOST, UPGRADE = "gpuwatchd-fleet", "gpuwatchd-host", "gpuwatchd-upgrade"
_TAG = "gpuwatchd"
_COLUMNS = 24


class Board:
    def __init__(self, uid: str, title: str, description: str, *, since: str, changes_of: str) -> None:
        """`changes_of` selects the series whose changes of stack are marked."""
        self._ids = itertools.count(1)
        others = dashboard.DashboardLink("gpuwatchd").type(model.DashboardLinkType.DASHBOARDS).tags([_TAG])
        self._builder = (
            dashboard.Dashboard(f"gpuwatchd / {title}")
            .uid(uid)
            .description(description)
            .tags([_TAG])
            .time(f"now-{since}", "now")
            .refresh("1m")
            .tooltip(model.DashboardCursorSync.CROSSHAIR)
            .link(others.include_vars(True).keep_time(True))
            .annotation(_stack_changes(changes_of))
            .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        )

    def variable(self, name: str, title: str, series: str, label: str, *, many: bool) -> None:
        query = f"label_values({series}, {label})"
        variable = (
            dashboard.QueryVariable(name)
            .label(title)
            .datasource(DATASOURCE)
            .query(query)
            .definition(query)
            .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .sort(model.VariableSort.ALPHABETICAL_ASC)
        )
        if many:
            everything = model.VariableOption(text="All", value="$__all")
            variable.multi(True).include_all(True).all_value(".*").current(everything)
        self._builder.with_variable(variable)

    def host_variables(self) -> None:
        host = 'instance="$instance"'
        self.variable("instance", "Host", "gpuwatchd_build_info", "instance", many=False)
        self.variable("gpu", "GPU", f"gpuwatchd_gpu_info{{{host}}}", "gpu", many=True)
        self.variable(
            "environment", "Environment", f"gpuwatchd_environment_info{{{host}}}", "environment", many=True
        )

    def section(self, title: str) -> None:
        self._builder.with_row(dashboard.Row(title).id(next(self._ids)))

    def line(self, *panels: Panel, height: int = 8, widths: Sequence[int] = ()) -> None:
        """Panels side by side across the page, by default equally wide."""
        for panel, width in zip(panels, widths or [_COLUMNS // len(panels)] * len(panels), strict=True):
            self._builder.with_panel(
                panel.id(next(self._ids)).datasource(DATASOURCE).span(width).height(height)
            )

    def build(self) -> model.Dashboard:
        built = self._builder.build()
        # The SDK's default tucks these away in a menu.
        for link in built.links or ():
            link.placement = None  # type: ignore[assignment]
        for annotation in built.annotations.list_val or ():
            annotation.placement = None  # type: ignore[assignment]
        return built


def _stack_changes(selector: str) -> dashboard.AnnotationQuery:
    changed = f"max by (instance, environment) (gpuwatchd_stack_change_timestamp_seconds{{{selector}}})"
    return (
        dashboard.AnnotationQuery()
        .name("Changes of stack")
        .datasource(DATASOURCE)
        .enable(True)
        .icon_color("purple")
        .target(prometheus.Dataquery().ref_id("Anno").expr(f"{changed} * 1000 > $__from"))
        .use_value_for_time(True)
        .title_format("The stack changed")
        .text_format("{{environment}} on {{instance}}")
        .tag_keys("instance,environment")
    )
