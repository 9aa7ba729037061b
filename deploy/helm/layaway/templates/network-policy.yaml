{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $policy := . }}
{{- range $component := list "router" "scorer" "worker" }}
{{- $pods := dict "root" $ "name" (print (include "layaway.name" $) "-" $component) "component" $component }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "layaway.metadata" $pods | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "layaway.selector" $pods | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq $component "router" }}
    - ports: [{port: grpc}, {port: http}]
      {{- with $policy.clients }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- else }}
    - ports: [{port: grpc}]
      from:
        - podSelector:
            matchLabels:
              {{- include "layaway.selector" (dict "root" $ "component" "router") | nindent 14 }}
    {{- end }}
    {{- /* A router's metrics share the API's port, so a rule for any scraper would admit any client. */}}
    {{- if or $policy.scrapers (ne $component "router") }}
    - ports: [{port: http}]
      {{- with $policy.scrapers }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
