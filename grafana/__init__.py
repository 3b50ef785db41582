"""Builds the dashboards and Grafana-managed alert rules that are committed here: `python -m grafana`."""
