"""The few kinds of panel that the dashboards use, in one style."""

from collections.abc import Mapping
from dataclasses import dataclass
from string import ascii_uppercase

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    prometheus,
    stat,
    statetimeline,
    table,
    timeseries,
)
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

DATASOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")

Panel = stat.Panel | statetimeline.Panel | table.Panel | timeseries.Panel
# Each state's colour, by its text, in the order of the numbers that stand for them.
States = Mapping[str, str]

HEALTH = {"healthy": "green", "unknown": "#8e8e8e", "degraded": "orange", "failed": "red"}
VERDICTS = {"same": "green", "improved": "blue", "inconclusive": "yellow", "regressed": "red"}
SEVERITIES = {"notice": "blue", "warning": "orange", "critical": "red"}


@dataclass(frozen=True)
class Value:
    """A table's column of numbers."""

    title: str
    expression: str
    unit: str = "none"
    states: States | None = None


def as_number(metric: str, label: str, states: States, selector: str, *, by: str) -> str:
    """A set of 0-or-1 series as the number of the worst state that holds."""
    terms = (f'({metric}{{{selector}, {label}="{state}"}} == 1) * {n}' for n, state in enumerate(states))
    return f"max by ({by}) ({' or '.join(terms)})"


def count(title: str, description: str, expression: str, colour: str) -> stat.Panel:
    """How many series `expression` has, coloured unless there are none."""
    steps = [model.Threshold(color="text"), model.Threshold(value=1, color=colour)]
    # Zero only while some gpuwatchd reports, so that a wrong data source does not look like good news.
    counted = f"count({expression}) or 0 * count(gpuwatchd_state_timestamp_seconds)"
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .with_target(_query(0, counted).instant())
        .unit("none")
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .color_mode(options.BigValueColorMode.VALUE)
        .graph_mode(options.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    )


def graph(
    title: str, description: str, unit: str, lines: Mapping[str, str], colours: States | None = None
) -> timeseries.Panel:
    """`lines` maps a legend to its query."""
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .axis_soft_min(0)
        .line_width(1)
        .fill_opacity(5)
        .show_points(options.VisibilityMode.NEVER)
        .legend(_legend())
        .tooltip(
            common.VizTooltipOptions()
            .mode(options.TooltipDisplayMode.MULTI)
            .sort(options.SortOrder.DESCENDING)
        )
    )
    for number, (legend, expression) in enumerate(lines.items()):
        panel.with_target(_query(number, expression).range().legend_format(legend))
    for name, colour in (colours or {}).items():
        panel.override_by_name(name, _properties({"color": {"mode": "fixed", "fixedColor": colour}}))
    return panel


def timeline(
    title: str, description: str, legend: str, expression: str, states: States
) -> statetimeline.Panel:
    return (
        statetimeline.Panel()
        .title(title)
        .description(description)
        .with_target(_query(0, expression).range().legend_format(legend))
        .unit("none")
        .mappings([_mapping(states)])
        # Under the default, thresholds, the panel would show ranges in place of the mapped states.
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED))
        .merge_values(True)
        .show_value(options.VisibilityMode.AUTO)
        .fill_opacity(80)
        .per_page(20)
        .legend(_legend())
    )


def listing(
    title: str, description: str, labels: Mapping[str, str], *values: Value, empty: str = "No data"
) -> table.Panel:
    """A row for each combination of `labels`, given with their headings. An untitled value is hidden."""
    panel = table.Panel().title(title).description(description).filterable(True).no_value(empty)
    headings = dict(labels)
    for number, value in enumerate(values):
        expression = f"max by ({', '.join(labels)}) ({value.expression})"
        panel.with_target(_query(number, expression).instant().format(PromQueryFormat.TABLE))
        if value.title:
            headings["Value" if len(values) == 1 else f"Value #{ascii_uppercase[number]}"] = value.title
            panel.override_by_name(value.title, _column(value))
    order = {name: number for number, name in enumerate(headings)}
    steps: dict[str, object] = {
        "merge": {},
        "filterFieldsByName": {"include": {"names": list(headings)}},
        "organize": {"indexByName": order, "renameByName": headings},
    }
    # `empty` speaks of the whole table, and would otherwise fill each empty cell too.
    panel.override_by_regexp(".*", _properties({"noValue": "-"}))
    return panel.transformations(
        [model.DataTransformerConfig(id_val=name, options=each) for name, each in steps.items()]
    )


def worst_first(panel: table.Panel, heading: str, *, descending: bool = True) -> table.Panel:
    return panel.sort_by([common.TableSortByFieldState().display_name(heading).desc(descending)])


def link_hosts(panel: table.Panel, uid: str) -> table.Panel:
    """Make the Host column open that dashboard on the row's host."""
    url = f"/d/{uid}?var-instance=${{__data.fields.Host}}&${{datasource:queryparam}}&${{__url_time_range}}"
    return panel.override_by_name("Host", _properties({"links": [{"title": "Open this host", "url": url}]}))


def _query(number: int, expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(ascii_uppercase[number]).datasource(DATASOURCE).expr(expression)


def _legend() -> common.VizLegendOptions:
    return (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(options.LegendDisplayMode.LIST)
        .placement(options.LegendPlacement.BOTTOM)
    )


def _mapping(states: States) -> model.ValueMap:
    return model.ValueMap(
        {
            str(number): model.ValueMappingResult(text=text, color=colour, index=number)
            for number, (text, colour) in enumerate(states.items())
        }
    )


def _column(value: Value) -> list[model.DynamicConfigValue]:
    if value.states:
        return _properties(
            {"mappings": [_mapping(value.states)], "custom.cellOptions": {"type": "color-text"}}
        )
    return _properties({"unit": value.unit})


def _properties(values: Mapping[str, object]) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(id_val=name, value=value) for name, value in values.items()]
