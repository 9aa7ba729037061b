{{- $name := include "layaway.name" . }}
{{- $settings := dict "worker" (list (printf "dns:%s-workers.%s.svc:50051" $name .Release.Namespace)) }}
{{- $settings = set $settings "worker" (concat $settings.worker (.Values.router.settings.worker | default list)) }}
{{- if .Values.scorer.enabled }}
{{- $settings = set $settings "scorer" (printf "%s-scorer.%s.svc:50051" $name .Release.Namespace) }}
{{- end }}
{{- /* The operator's own workers are beside the pools, and don't replace them. */}}
{{- $values := set (deepCopy .Values.router) "settings" (omit .Values.router.settings "worker") }}
{{ include "layaway.workload" (dict "root" . "name" (print $name "-router") "component" "router" "image" "layaway-router" "values" $values "settings" $settings) }}
---
{{ include "layaway.service" (dict "root" . "name" $name "component" "router" "service" $values.service) }}
