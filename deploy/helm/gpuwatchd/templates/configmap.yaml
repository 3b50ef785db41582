apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpuwatchd.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpuwatchd.labels" (list . dict) | nindent 4 }}
{{ dict "data" (dict "config.toml" (include "gpuwatchd.config" .)) | toYaml }}
