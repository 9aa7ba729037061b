# Every `settings` table holds Layaway's own settings, with the keys of its TOML file.

image:
  # Required: where you pushed layaway-router, layaway-scorer and layaway-worker-{cpu,cuda,vulkan}.
  registry: ""
  # The chart's appVersion when empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The address that every service listens on. Use "::" in an IPv6 cluster.
host: 0.0.0.0

router:
  replicas: 2
  # `metrics_by_key: true` fills the dashboard's panels for keys. Whoever can scrape then sees their names.
  settings: {}
  service:
    type: ClusterIP
    annotations: {}
  # After SIGTERM: how long it still takes new calls, while load balancers catch up, and then how
  # long its replies may take.
  drainDelaySeconds: 10
  drainTimeoutSeconds: 300
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}

scorer:
  enabled: true
  replicas: 1
  # `laya: "off"` leaves the built-in classifier, which downloads nothing.
  settings: {}
  # As for workers, it must outlast the cluster's DNS cache.
  drainDelaySeconds: 35
  drainTimeoutSeconds: 15
  resources:
    requests: {cpu: "1", memory: 3Gi}
    limits: {memory: 6Gi}

# Each pool is a Deployment of workers with one kind of device. It takes any key of
# workerDefaults. Like router and scorer, it also takes image, resources, nodeSelector, affinity,
# tolerations, topologySpreadConstraints, priorityClassName, runtimeClassName, podAnnotations,
# podLabels, env, volumes and volumeMounts.
workers:
  - name: cpu
    device: cpu
    models:
      smol:
        source: HuggingFaceTB/SmolLM2-360M-Instruct
    resources:
      requests: {cpu: "2", memory: 3Gi}
      limits: {memory: 6Gi}

# Servers that you already run, such as vLLM. Each gets a small pod that stands for it as a worker:
#   - name: vllm
#     url: http://vllm.inference.svc:8000
#     existingSecret: vllm-key        # a Secret whose `key` it is sent
#     options: {aliases: {Qwen/Qwen3.5-9B: qwen}}   # any other keys of an [[upstream]] table
# It also takes resources, nodeSelector, affinity, tolerations, volumes and volumeMounts.
upstreams: []

workerDefaults:
  replicas: 1
  settings:
    # A pod holds its device whether or not it uses it, so its models stay ready.
    preload: true
    idle_deactivate: 0
    idle_unload: 0
  # How long downloading, converting and loading may take.
  startupSeconds: 3600
  # In an upgrade, a new pod must stay ready for this long before an old one is stopped.
  minReadySeconds: 40
  # With no spare device to surge onto, use maxSurge 0 and maxUnavailable 1.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # After SIGTERM a worker serves on for this long. It must outlast the cluster's DNS cache,
  # usually 30 s, which hides the pod's successor from the routers.
  drainDelaySeconds: 35
  # Replies that outlast half of this go on at another worker.
  drainTimeoutSeconds: 60
  # Needs KEDA, and monitoring.serviceMonitor and monitoring.prometheusAddress.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # Running and queued requests for each replica.
    targetRequests: 4
    scaleDownSeconds: 600

# Downloaded and converted models, shared by the workers and the scorer. With neither a claim
# nor a size, each pod downloads its own. User 10001 must be able to write to the volume, and
# most ReadWriteMany drivers ignore fsGroup: see "The model cache" in docs/deployment.md.
cache:
  existingClaim: ""
  size: ""
  storageClass: ""
  accessMode: ReadWriteMany

auth:
  enabled: true
  # A Secret with api-keys (separated by commas), operator-key and service-key. When empty, the
  # chart makes one with random keys, and keeps them through upgrades.
  existingSecret: ""
  # Named keys, each with any of weight, priority, max_slots and tokens_per_minute, such as
  # `nightly: {priority: background}`. The key itself is key-NAME in that Secret.
  keys: {}

tls:
  # A Secret with tls.crt and tls.key, and ca.crt if mutual. TLS is off when empty.
  existingSecret: ""
  # False secures only the routers' own ports.
  mutual: true
  # Makes Prometheus trust ca.crt even when TLS isn't mutual.
  privateAuthority: false
  # A name in the certificate. The routers' Service, NAME.NAMESPACE.svc, when empty.
  serverName: ""

hub:
  # A Secret whose `token` opens gated models.
  existingSecret: ""

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may call the routers, and that may scrape. Empty admits all.
  # With clients set, name the scrapers too: a router's metrics are on the API's port.
  clients: []
  scrapers: []

monitoring:
  # These two need the Prometheus Operator, and the labels that your Prometheus selects by.
  serviceMonitor: {enabled: false, interval: 15s, labels: {}}
  alerts: {enabled: false, labels: {}}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
  # The URL at which KEDA queries Prometheus.
  prometheusAddress: ""

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
