# A fleet that runs on two cores: tiny models from a volume, and short waits.
router:
  drainDelaySeconds: 6
  settings:
    # A rule with a class makes them ask the scorer about every request that names no model.
    rules: [{class: code, model: script}]
    dns_interval: 0.5
    metrics_by_key: true
scorer:
  drainDelaySeconds: 4
  settings: {laya: /models/laya}
  volumes: &volumes [{name: models, persistentVolumeClaim: {claimName: models}}]
  volumeMounts: &mounts [{name: models, mountPath: /models, readOnly: true}]
workers:
  - name: cpu
    device: cpu
    replicas: 2
    minReadySeconds: 2
    # The test's DNS is 2 s out of date, where a cluster's is up to 30.
    drainDelaySeconds: 5
    # So short that long replies have to move to another worker.
    drainTimeoutSeconds: 3
    models:
      tiny: {source: /models/tiny.gguf}
      script:
        source: scripted
        backend: tests.support.scripted:ScriptedBackend
        ctx: 2048
        # A prefill takes time, so that a session's KV is worth keeping and copying.
        options: {step_seconds: 0.03, token_seconds: 0.001}
    settings: {share_cores: true, slots: 6}
    resources:
      requests: {cpu: 500m}
    volumes: *volumes
    volumeMounts: *mounts
auth:
  keys: {nightly: {priority: background}}
cache: {size: 1Gi}
tls: {existingSecret: tls}
monitoring:
  serviceMonitor: {enabled: true}
  alerts: {enabled: true}
  prometheusAddress: http://prometheus.example:9090
