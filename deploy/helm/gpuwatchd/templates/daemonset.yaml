{{- $nvidia := eq (required "set vendor to nvidia or amd" .Values.vendor) "nvidia" }}
{{- $repository := required "set image.repository to your build of deploy/container; none is published" .Values.image.repository }}
{{- $tag := required "set image.tag to the tag that you pushed" .Values.image.tag }}
{{- $runtimeClass := and $nvidia (not .Values.nvidia.nri) .Values.nvidia.runtimeClassName }}
{{- $keepsNode := or .Values.node.condition .Values.node.taint }}
{{- $annotations := merge (dict "checksum/config" (include "gpuwatchd.config" . | sha256sum)) .Values.podAnnotations }}
{{- if and $nvidia (not $runtimeClass) }}
{{- /* Asks NVIDIA's NRI plugin for every GPU and the driver's libraries. Nothing else reads it. */}}
{{- $annotations = merge $annotations (dict "nvidia.cdi.k8s.io/container.gpuwatchd" "management.nvidia.com/gpu=all") }}
{{- end }}
{{- $healthz := dict "path" "/healthz" "port" "metrics" "scheme" (ternary "HTTP" "HTTPS" (empty .Values.tls.secretName)) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpuwatchd.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpuwatchd.labels" (list . dict) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpuwatchd.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels: {{- include "gpuwatchd.labels" (list . .Values.podLabels) | nindent 8 }}
      annotations: {{- toYaml $annotations | nindent 8 }}
    spec:
      # The driver lists a GPU's processes by the host's PIDs. Without these, a job could pass for a worker.
      hostPID: true
      automountServiceAccountToken: {{ $keepsNode }}
      {{- if $keepsNode }}
      serviceAccountName: {{ include "gpuwatchd.name" . }}
      {{- end }}
      enableServiceLinks: false
      {{- with $runtimeClass }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- if or .Values.nodeSelector .Values.affinity }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      {{- else if $nvidia }}
      nodeSelector:
        nvidia.com/gpu.present: "true"
      {{- else }}
      # AMD's operator has one label for whole cards and another for virtual functions. Either term will do.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range list "amd-gpu" "amd-vgpu" }}
              - matchExpressions:
                  - key: feature.node.kubernetes.io/{{ . }}
                    operator: In
                    values: ["true"]
              {{- end }}
      {{- end }}
      {{- range $key := list "affinity" "tolerations" "imagePullSecrets" "priorityClassName" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: gpuwatchd
          image: {{ printf "%s:%s" $repository $tag | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run]
          # The only way past the device cgroup, to the GPUs and /dev/kmsg, that takes no GPU from the scheduler.
          securityContext:
            privileged: true
            runAsUser: 0
          {{- if or $nvidia $keepsNode .Values.extraEnv }}
          env:
            {{- if $keepsNode }}
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- end }}
            {{- if $nvidia }}
            - name: NVIDIA_VISIBLE_DEVICES
              value: all
            - name: NVIDIA_DRIVER_CAPABILITIES
              value: compute,utility
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          ports:
            - name: metrics
              containerPort: {{ .Values.port }}
          # /healthz speaks of the daemon alone, so a failed GPU restarts nothing.
          startupProbe:
            httpGet: {{ toJson $healthz }}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {{ toJson $healthz }}
            periodSeconds: 30
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {{ toJson $healthz }}
            periodSeconds: 30
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            # /sys, /proc and /dev, and for the stack checks the kernel's modules, amdgpu.ids and the accounts.
            - name: host
              mountPath: /host
              readOnly: true
              mountPropagation: HostToContainer
            - name: state
              mountPath: /var/lib/gpuwatchd
            - name: config
              mountPath: /etc/gpuwatchd
              readOnly: true
            - name: shm
              mountPath: /dev/shm
            {{- if .Values.tls.secretName }}
            - name: tls
              mountPath: /run/gpuwatchd/tls
              readOnly: true
            {{- end }}
            {{- if .Values.token.secretName }}
            - name: token
              mountPath: /run/gpuwatchd/token
              readOnly: true
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: host
          hostPath:
            path: /
            type: Directory
        - name: state
          hostPath:
            path: {{ quote .Values.stateDir }}
            type: DirectoryOrCreate
        - name: config
          configMap:
            name: {{ include "gpuwatchd.name" . }}
        # A pod's own 64 MiB is too little for NCCL and RCCL.
        - name: shm
          emptyDir:
            medium: Memory
        {{- with .Values.tls.secretName }}
        - name: tls
          secret:
            secretName: {{ quote . }}
            defaultMode: 256
        {{- end }}
        {{- with .Values.token.secretName }}
        - name: token
          secret:
            secretName: {{ quote . }}
            defaultMode: 256
            items:
              - key: {{ quote $.Values.token.key }}
                path: token
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
