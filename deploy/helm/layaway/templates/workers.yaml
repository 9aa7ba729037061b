{{- $release := include "layaway.name" . }}
{{ include "layaway.service" (dict "root" . "name" (print $release "-workers") "component" "worker" "headless" true) }}

{{- $seen := list }}
{{- range $given := .Values.workers }}
{{- if has $given.name $seen }}
{{- fail (printf "workers: two pools are named %s" $given.name) }}
{{- end }}
{{- $seen = append $seen $given.name }}
{{- $pool := mergeOverwrite (deepCopy $.Values.workerDefaults) (deepCopy $given) }}
{{- if hasPrefix "cuda" $pool.device }}
{{- include "layaway.requireGpu" $pool }}
{{- end }}
{{- $workload := dict "root" $ "name" (print $release "-worker-" $pool.name) "component" "worker" "pool" $pool.name "values" $pool }}
{{- $workload = set $workload "image" (print "layaway-worker-" (regexFind "^[a-z]+" $pool.device)) }}
{{- $workload = set $workload "settings" (dict "device" (list $pool.device) "models" $pool.models) }}
---
{{ include "layaway.workload" $workload }}
{{- if $pool.autoscaling.enabled }}
---
{{ include "layaway.autoscaler" $workload }}
{{- end }}
{{- end }}

{{- /* An upstream has one pod, because routers would count its slots once for each. */}}
{{- range $given := .Values.upstreams }}
{{- if has $given.name $seen }}
{{- fail (printf "upstreams: the name %s is taken" $given.name) }}
{{- end }}
{{- $seen = append $seen $given.name }}
{{- $small := dict "requests" (dict "cpu" "100m" "memory" "192Mi") "limits" (dict "memory" "1Gi") }}
{{- $pod := mergeOverwrite (deepCopy $.Values.workerDefaults) (dict "resources" $small) (deepCopy $given) }}
{{- $pod = merge (dict "replicas" 1) (omit $pod "autoscaling") }}
{{- $upstream := merge (pick $given "name" "url") ($given.options | default dict) }}
{{- with $given.existingSecret }}
{{- $upstream = set $upstream "api_key_variable" "UPSTREAM_KEY" }}
{{- $key := dict "name" "UPSTREAM_KEY" "valueFrom" (dict "secretKeyRef" (dict "name" . "key" "key")) }}
{{- $pod = set $pod "env" (append ($pod.env | default list) $key) }}
{{- end }}
{{- $workload := dict "root" $ "name" (print $release "-worker-" $given.name) "component" "worker" "pool" $given.name "values" $pod }}
---
{{ include "layaway.workload" (merge $workload (dict "image" "layaway-worker-cpu" "settings" (dict "upstream" $upstream))) }}
{{- end }}
