{{- if .Values.prometheusRule.enabled }}
{{- $groups := list }}
{{- range list "recording" "alerts" }}
{{- $file := printf "files/rules/%s.yml" . }}
{{- $groups = concat $groups (required (printf "%s is missing; install from a whole clone, or use helm package" $file) ($.Files.Get $file | fromYaml).groups) }}
{{- end }}
{{- with $docs := .Values.prometheusRule.docsUrl }}
{{- range $group := $groups }}
{{- range $rule := $group.rules }}
{{- if hasPrefix "docs/" (dig "annotations" "runbook_url" "" $rule) }}
{{- $_ := set $rule.annotations "runbook_url" (print (trimSuffix "/" $docs) (trimPrefix "docs" $rule.annotations.runbook_url)) }}
{{- end }}
{{- end }}
{{- end }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gpuwatchd.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpuwatchd.labels" (list . .Values.prometheusRule.labels) | nindent 4 }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
