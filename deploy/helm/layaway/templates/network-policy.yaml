{{- /* Ports are numbers, because some network plugins drop a rule whose port is a name. */}}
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
    - ports: [{port: 50051}, {port: 8080}]
      {{- with $policy.clients }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- else }}
    - ports: [{port: 50051}]
      from:
        - podSelector:
            matchLabels:
              {{- include "layaway.selector" (dict "root" $ "component" "router") | nindent 14 }}
        {{- /* Workers fetch state from each other. */}}
        {{- if eq $component "worker" }}
        - podSelector:
            matchLabels:
              {{- include "layaway.selector" $pods | nindent 14 }}
        {{- end }}
    {{- end }}
    {{- /* A router's metrics share the API's port, so a rule for any scraper would admit any client. */}}
    {{- if or $policy.scrapers (ne $component "router") }}
    - ports: [{port: 8080}]
      {{- with $policy.scrapers }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
