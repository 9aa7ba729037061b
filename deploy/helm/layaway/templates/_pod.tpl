{{/* A pod's spec. Takes what layaway.workload does. */}}
{{- define "layaway.pod" -}}
{{- $all := .root.Values -}}
{{- $values := .values -}}
{{- $router := eq .component "router" -}}
{{- $tls := and $all.tls.existingSecret (or $router $all.tls.mutual) -}}
{{- $keys := and $router $all.auth.enabled -}}
{{- $scheme := and $tls $router | empty | ternary "HTTP" "HTTPS" -}}
automountServiceAccountToken: false
enableServiceLinks: false
terminationGracePeriodSeconds: {{ include "layaway.graceSeconds" $values }}
securityContext:
  {{- toYaml $all.podSecurityContext | nindent 2 }}
{{- with $all.image.pullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with pick $values "nodeSelector" "affinity" "tolerations" "priorityClassName" "runtimeClassName" }}
{{ toYaml . }}
{{- end }}
topologySpreadConstraints:
  {{- if hasKey $values "topologySpreadConstraints" }}
  {{- toYaml $values.topologySpreadConstraints | nindent 2 }}
  {{- else }}
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    {{- /* Pods that a rollout is about to stop don't count. */}}
    matchLabelKeys: [pod-template-hash]
    labelSelector:
      matchLabels:
        {{- include "layaway.selector" . | nindent 8 }}
  {{- end }}
containers:
  - name: {{ .component }}
    {{- $tag := $all.image.tag | default .root.Chart.AppVersion }}
    image: {{ $values.image | default (printf "%s/%s:%s" (trimSuffix "/" $all.image.registry) .image $tag) | quote }}
    imagePullPolicy: {{ $all.image.pullPolicy }}
    command: [layaway, {{ .component }}]
    args:
      - --config=/etc/layaway/settings/layaway.toml
      - {{ print "--host=" $all.host | quote }}
      - --grpc-port=50051
      - --http-port=8080
      - --drain-delay={{ $values.drainDelaySeconds }}
      - --drain-timeout={{ $values.drainTimeoutSeconds }}
      {{- /* The kubelet updates mounted files in place, and signals nobody. */}}
      - --reload-interval=2
      {{- if $keys }}
      - --keys-dir=/etc/layaway/keys
      {{- end }}
      {{- if $tls }}
      - --tls-cert=/etc/layaway/tls/tls.crt
      - --tls-key=/etc/layaway/tls/tls.key
      {{- if $all.tls.mutual }}
      - --tls-ca=/etc/layaway/tls/ca.crt
      - {{ print "--tls-server-name=" (include "layaway.serverName" .root) | quote }}
      {{- end }}
      {{- end }}
    env:
      {{- include "layaway.env" . | trim | nindent 6 }}
    ports:
      - {name: grpc, containerPort: 50051}
      - {name: http, containerPort: 8080}
    startupProbe:
      httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
      periodSeconds: 2
      timeoutSeconds: 2
      failureThreshold: {{ div (add1 ($values.startupSeconds | default 120)) 2 }}
    readinessProbe:
      httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
      periodSeconds: 5
      timeoutSeconds: 5
    livenessProbe:
      httpGet: {path: /health/live, port: http, scheme: {{ $scheme }}}
      periodSeconds: 10
      timeoutSeconds: 10
      failureThreshold: 6
      {{- /* A process that is stuck can't drain, so it isn't given the time to. */}}
      terminationGracePeriodSeconds: 10
    {{- with $values.resources }}
    resources:
      {{- toYaml . | nindent 6 }}
    {{- end }}
    securityContext:
      {{- toYaml $all.securityContext | nindent 6 }}
    terminationMessagePolicy: FallbackToLogsOnError
    volumeMounts:
      - {name: settings, mountPath: /etc/layaway/settings, readOnly: true}
      - {name: tmp, mountPath: /tmp}
      {{- if $keys }}
      - {name: keys, mountPath: /etc/layaway/keys, readOnly: true}
      {{- end }}
      {{- if $tls }}
      - {name: tls, mountPath: /etc/layaway/tls, readOnly: true}
      {{- end }}
      {{- if not $router }}
      - {name: cache, mountPath: /var/cache/layaway}
      {{- end }}
      {{- if .pool }}
      - {name: state, mountPath: /var/lib/layaway}
      {{- end }}
      {{- with $values.volumeMounts }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
volumes:
  - name: settings
    configMap: {name: {{ .name }}}
  - name: tmp
    emptyDir: {}
  {{- if $keys }}
  - name: keys
    secret: {secretName: {{ include "layaway.keysSecret" .root | quote }}}
  {{- end }}
  {{- if $tls }}
  - name: tls
    secret: {secretName: {{ $all.tls.existingSecret | quote }}}
  {{- end }}
  {{- if not $router }}
  - name: cache
    {{- if or $all.cache.existingClaim $all.cache.size }}
    persistentVolumeClaim:
      claimName: {{ $all.cache.existingClaim | default (print (include "layaway.name" .root) "-cache") | quote }}
    {{- else }}
    emptyDir: {}
    {{- end }}
  {{- end }}
  {{- if .pool }}
  {{- /* Conversations and measured speeds are one worker's own, so they stay out of the shared cache. */}}
  - name: state
    emptyDir: {}
  {{- end }}
  {{- with $values.volumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{/* Takes a workload's values. After draining, a worker may take 30 s to save its conversations. */}}
{{- define "layaway.graceSeconds" -}}
{{ add .drainDelaySeconds .drainTimeoutSeconds 35 }}
{{- end -}}

{{- define "layaway.env" -}}
{{- $all := .root.Values -}}
{{- $router := eq .component "router" -}}
{{- if and $all.auth.enabled (not $router) }}
- name: LAYAWAY_SERVICE_KEY
  valueFrom:
    secretKeyRef: {name: {{ include "layaway.keysSecret" .root | quote }}, key: service-key}
{{- end }}
- {name: HOME, value: /tmp}
{{- if not $router }}
- {name: LAYAWAY_CACHE_DIR, value: /var/cache/layaway}
- {name: HF_HOME, value: /var/cache/layaway/hub}
{{- with $all.hub.existingSecret }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ . | quote }}, key: token}
{{- end }}
{{- /* With no CPU limit, a process would start a thread for every core of its node. */}}
{{- $threads := .pool | empty | ternary "laya_threads" "threads" }}
{{- if and (dig "resources" "requests" "cpu" "" .values) (not (hasKey .values.settings $threads)) }}
- name: LAYAWAY_{{ upper $threads }}
  valueFrom:
    resourceFieldRef: {resource: requests.cpu, divisor: "1"}
{{- end }}
{{- end }}
{{- if .pool }}
- {name: LAYAWAY_STATE_DIR, value: /var/lib/layaway}
- name: LAYAWAY_NAME
  valueFrom:
    fieldRef: {fieldPath: metadata.name}
{{- end }}
{{- with .values.env }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/*
Takes a pool. Without a limit, its pods land on nodes with no GPU, or use cards that other pods were
given. Any vendor's resource will do, since MIG slices and shared cards have names of their own. A
pool that sets NVIDIA_VISIBLE_DEVICES or a runtime class gets its cards without the scheduler.
*/}}
{{- define "layaway.requireGpu" -}}
{{- $given := .runtimeClassName -}}
{{- range $resource, $count := (.resources).limits -}}
{{- $given = or $given (and (contains "/" $resource) (int $count)) -}}
{{- end -}}
{{- range .env -}}
{{- $given = or $given (eq .name "NVIDIA_VISIBLE_DEVICES") -}}
{{- end -}}
{{- if not $given -}}
{{- fail (printf "pool %s: %s needs a GPU; set resources.limits to {nvidia.com/gpu: %d}" .name .device (len (splitList "+" .device))) -}}
{{- end -}}
{{- end -}}
