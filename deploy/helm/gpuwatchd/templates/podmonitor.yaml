{{- if .Values.podMonitor.enabled }}
{{- $tls := .Values.podMonitor.tlsConfig }}
{{- if and .Values.tls.secretName (not (or $tls.serverName $tls.insecureSkipVerify)) }}
{{- fail "pods are scraped by address, so set podMonitor.tlsConfig.serverName to a name in the certificate" }}
{{- end }}
{{- if and .Values.tls.verifyClients (not (and $tls.cert $tls.keySecret)) }}
{{- fail "with tls.verifyClients, Prometheus needs a certificate; set podMonitor.tlsConfig.cert and keySecret" }}
{{- end }}
{{- $job := first (.Files.Get "files/prometheus.yml" | fromYaml).scrape_configs -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gpuwatchd.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpuwatchd.labels" (list . .Values.podMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpuwatchd.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      {{- if .Values.tls.secretName }}
      scheme: https
      tlsConfig: {{- toYaml $tls | nindent 8 }}
      {{- end }}
      {{- with .Values.token.secretName }}
      authorization:
        credentials:
          name: {{ quote . }}
          key: {{ quote $.Values.token.key }}
      {{- end }}
      relabelings:
        - action: replace
          targetLabel: job
          replacement: gpuwatchd
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
        # A new pod on the same node must not end its alerts and start them again.
        - action: labeldrop
          regex: pod|container|endpoint
      {{- with $job.metric_relabel_configs }}
      metricRelabelings:
        {{- toYaml . | replace "source_labels:" "sourceLabels:" | replace "target_label:" "targetLabel:" | nindent 8 }}
      {{- end }}
{{- end }}
