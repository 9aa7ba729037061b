{{- $name := include "layaway.name" . }}
{{- $settings := dict "worker" (list (printf "dns:%s-workers.%s.svc:50051" $name .Release.Namespace)) }}
{{- $settings = set $settings "worker" (concat $settings.worker (.Values.router.settings.worker | default list)) }}
{{- if .Values.scorer.enabled }}
{{- /* A cluster IP follows a lone scorer with no DNS delay, but would send all calls to one of several. */}}
{{- $scorer := gt (int .Values.scorer.replicas) 1 | ternary "dns:%s-scorers.%s.svc:50051" "%s-scorer.%s.svc:50051" }}
{{- $settings = set $settings "scorer" (printf $scorer $name .Release.Namespace) }}
{{- end }}
{{- with .Values.auth.keys }}
{{- if not $.Values.auth.enabled }}
{{- fail "auth.keys needs auth.enabled" }}
{{- end }}
{{- $settings = set $settings "keys" . }}
{{- end }}
{{- /* The operator's own workers are beside the pools, and don't replace them. */}}
{{- $values := set (deepCopy .Values.router) "settings" (omit .Values.router.settings "worker") }}
{{ include "layaway.workload" (dict "root" . "name" (print $name "-router") "component" "router" "image" "layaway-router" "values" $values "settings" $settings) }}
---
{{ include "layaway.service" (dict "root" . "name" $name "component" "router" "service" $values.service) }}
