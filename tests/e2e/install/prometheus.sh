#!/usr/bin/env bash
# Prometheus with promtool, Alertmanager with amtool, and node_exporter.
source "$(dirname "$0")/common.bash"
debian_packages prometheus prometheus-alertmanager prometheus-node-exporter
