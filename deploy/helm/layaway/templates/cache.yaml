{{- with .Values.cache }}
{{- if and .size .existingClaim }}
{{- fail "cache: set size for a new claim, or existingClaim, but not both" }}
{{- end }}
{{- if .size }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "layaway.metadata" (dict "root" $ "name" (print (include "layaway.name" $) "-cache")) | nindent 2 }}
spec:
  accessModes: [{{ .accessMode }}]
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .size }}
{{- end }}
{{- end }}
