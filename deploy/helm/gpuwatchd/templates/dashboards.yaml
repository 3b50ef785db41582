{{- if .Values.dashboards.enabled }}
{{- $files := .Files.Glob "files/dashboards/*.json" }}
{{- if not $files }}
{{- fail "files/dashboards is empty; install from a whole clone, or use helm package" }}
{{- end }}
{{- range $path, $_ := $files }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpuwatchd.name" $ }}-dashboard-{{ base $path | trimSuffix ".json" | replace "_" "-" }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "gpuwatchd.labels" (list $ $.Values.dashboards.labels) | nindent 4 }}
  annotations: {{ toJson $.Values.dashboards.annotations }}
data:
  {{- /* The sidecar writes every chart's files into one folder. */}}
  gpuwatchd-{{ base $path | trimPrefix "gpuwatchd-" }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
