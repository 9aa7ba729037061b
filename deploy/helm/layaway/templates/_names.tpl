{{/* Short enough for "-worker-" and a pool's name to fit in a label's 63 characters. */}}
{{- define "layaway.name" -}}
{{- $name := contains "layaway" .Release.Name | ternary .Release.Name (print .Release.Name "-layaway") -}}
{{- if gt (len $name) 35 -}}
{{- $name = print ($name | trunc 28 | trimSuffix "-") "-" (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{/* The value of the `fleet` label on this release's metrics. */}}
{{- define "layaway.fleet" -}}
{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end -}}

{{- define "layaway.keysSecret" -}}
{{ .Values.auth.existingSecret | default (print (include "layaway.name" .) "-keys") }}
{{- end -}}

{{- define "layaway.serverName" -}}
{{ .Values.tls.serverName | default (printf "%s.%s.svc" (include "layaway.name" .) .Release.Namespace) }}
{{- end -}}

{{/* Takes root, and optionally component and pool. */}}
{{- define "layaway.selector" -}}
app.kubernetes.io/name: layaway
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .component }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- with .pool }}
layaway/pool: {{ . | quote }}
{{- end }}
{{- end -}}

{{/* Takes what the selector does, and name, and optionally labels. */}}
{{- define "layaway.metadata" -}}
name: {{ .name }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "layaway.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  {{- with .labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}
