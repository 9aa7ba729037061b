{{- if and .Values.auth.enabled (not .Values.auth.existingSecret) }}
{{- $name := include "layaway.keysSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "layaway.metadata" (dict "root" . "name" $name) | nindent 2 }}
data:
  {{- $entries := list "api-keys" "operator-key" "service-key" }}
  {{- range $key, $_ := .Values.auth.keys }}
  {{- $entries = append $entries (print "key-" $key) }}
  {{- end }}
  {{- range $entries }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
