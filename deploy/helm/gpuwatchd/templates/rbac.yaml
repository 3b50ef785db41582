{{- if or .Values.node.condition .Values.node.taint }}
{{- $name := include "gpuwatchd.name" . }}
{{- $role := printf "%s:%s" .Release.Namespace $name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpuwatchd.labels" (list . dict) | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $role }}
  labels: {{- include "gpuwatchd.labels" (list . dict) | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [get, patch]
  {{- if .Values.node.taint }}
  # The brake counts the nodes that are tainted.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ quote $role }}
  labels: {{- include "gpuwatchd.labels" (list . dict) | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ quote $role }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ quote .Release.Namespace }}
{{- end }}
