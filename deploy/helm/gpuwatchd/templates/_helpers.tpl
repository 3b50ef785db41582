{{- define "gpuwatchd.name" -}}
{{ ternary .Release.Name (printf "%s-gpuwatchd" .Release.Name) (contains "gpuwatchd" .Release.Name) }}
{{- end }}

{{- define "gpuwatchd.selector" -}}
app.kubernetes.io/name: gpuwatchd
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* Takes the root context and further labels, which cannot replace the chart's own. */}}
{{- define "gpuwatchd.labels" -}}
{{- $root := index . 0 }}
{{- $own := dict "app.kubernetes.io/managed-by" $root.Release.Service }}
{{- merge $own (include "gpuwatchd.selector" $root | fromYaml) (index . 1) | toYaml }}
{{- end }}

{{- define "gpuwatchd.config" -}}
{{- $tls := .Values.tls.secretName }}
{{- $token := .Values.token.secretName }}
{{- if and .Values.tls.verifyClients (not $tls) }}
{{- fail "tls.verifyClients has no effect without TLS; set tls.secretName too" }}
{{- end }}
{{- if regexMatch `(?m)^\s*(listen|state_dir|sysroot)\s*=` .Values.config }}
{{- fail "config sets listen, state_dir or sysroot, which the chart does; use the values address, port and stateDir" }}
{{- end }}
{{- $host := ternary (printf "[%s]" .Values.address) .Values.address (contains ":" .Values.address) -}}
listen = "{{ $host }}:{{ .Values.port }}"
state_dir = "/var/lib/gpuwatchd"
sysroot = "/host"
{{- $serving := list "[serving]" }}
{{- if $tls }}
{{- $serving = concat $serving (list `certificate_file = "/run/gpuwatchd/tls/tls.crt"` `key_file = "/run/gpuwatchd/tls/tls.key"`) }}
{{- end }}
{{- if .Values.tls.verifyClients }}
{{- $serving = append $serving `client_ca_file = "/run/gpuwatchd/tls/ca.crt"` }}
{{- end }}
{{- if $token }}
{{- $serving = append $serving `token_file = "/run/gpuwatchd/token/token"` }}
{{- end }}
{{- /* TOML allows a table only once, so the chart's keys join the user's. */}}
{{- $config := .Values.config }}
{{- if or .Values.node.condition .Values.node.taint }}
{{- if regexMatch `(?m)^\s*(\[\s*kubernetes\s*\]|kubernetes\s*[.=])` $config }}
{{- fail "config has a [kubernetes] table, which the chart writes; use the values node.condition and node.taint" }}
{{- end }}
{{- $policy := `(?m)^[ \t]*\[[ \t]*policy[ \t]*\]` }}
{{- $drainOn := "[policy]\ndrain_on = \"hardware\"" }}
{{- if not (regexMatch `(?m)^\s*(drain_on\s*=|policy\s*[.=])` $config) }}
{{- $config = ternary (regexReplaceAllLiteral $policy $config $drainOn) (printf "%s\n%s" $config $drainOn) (regexMatch $policy $config) }}
{{- end }}
{{- $config = printf "%s\n[kubernetes]\ncondition = true\ntaint = %t" $config .Values.node.taint }}
{{- end }}
{{- $header := `(?m)^[ \t]*\[[ \t]*serving[ \t]*\]` }}
{{- if regexMatch $header $config }}
{{ regexReplaceAllLiteral $header $config (join "\n" $serving) }}
{{- else }}
{{ $config }}
{{- if or $tls $token }}
{{ join "\n" $serving }}
{{- end }}
{{- end }}
{{- if not (regexMatch `(?m)^\s*(\[\[\s*environment\s*\]\]|environment\s*=\s*\[)` .Values.config) }}
[[environment]]
name = "image"
python = "python3"
user = "root"
{{- end }}
{{ end }}
