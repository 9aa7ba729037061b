{{/*
What the routers, the scorer and each pool have in common: a ConfigMap, a Deployment and a
disruption budget. Takes root, name, component, pool, image (its name in the registry), values,
and settings (the chart's own, which those in values override).
*/}}
{{- define "layaway.workload" -}}
{{- $values := .values -}}
{{- $table := mergeOverwrite (dict "log_format" "json") .settings $values.settings -}}
{{- $settings := toToml $table -}}
{{- /* Running pods reload the others, so only a change of these replaces them. */ -}}
{{- $fixed := omit $table "models" "rules" "keys" "worker" | toToml -}}
{{- /* Helm reads every number as a float. */ -}}
{{- $settings = regexReplaceAll `(?m)( = -?\d+)\.0$` $settings "${1}" -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "layaway.metadata" . | nindent 2 }}
data:
  layaway.toml: |
    {{- $settings | trim | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "layaway.metadata" . | nindent 2 }}
spec:
  {{- if not (dig "autoscaling" "enabled" false $values) }}
  replicas: {{ $values.replicas }}
  {{- else }}
  {{- /* An upgrade that drops this field resets it to 1, so it repeats the pool's present size. */}}
  {{- with lookup "apps/v1" "Deployment" .root.Release.Namespace .name }}
  replicas: {{ .spec.replicas }}
  {{- end }}
  {{- end }}
  {{- with $values.minReadySeconds }}
  minReadySeconds: {{ . }}
  {{- end }}
  {{- /* A new pod may have to wait for the device that an old one holds until it has ended. */}}
  progressDeadlineSeconds: {{ add 600 (include "layaway.graceSeconds" $values) $values.startupSeconds $values.minReadySeconds }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- $values.rollingUpdate | default (dict "maxSurge" 1 "maxUnavailable" 0) | toYaml | nindent 6 }}
  selector:
    matchLabels:
      {{- include "layaway.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "layaway.selector" . | nindent 8 }}
        {{- with $values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        checksum/settings: {{ sha256sum $fixed | quote }}
        {{- with $values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "layaway.pod" . | nindent 6 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "layaway.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "layaway.selector" . | nindent 6 }}
{{- end -}}

{{/*
Takes root, name, component, and optionally service (type and annotations), headless or unscraped.
A ServiceMonitor selects by the component's label, so a second Service for the same pods omits it.
*/}}
{{- define "layaway.service" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "layaway.metadata" (.unscraped | empty | ternary . (omit . "component")) | nindent 2 }}
  {{- with (.service).annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ (.service).type | default "ClusterIP" }}
  {{- if .headless }}
  clusterIP: None
  {{- end }}
  selector:
    {{- include "layaway.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: http, port: 8080, targetPort: http}
{{- end -}}
