# Every feature of the chart, turned on.
image:
  pullSecrets: [{name: registry}]
router:
  replicas: 3
  service: {type: LoadBalancer, annotations: {example.com/internal: "true"}}
  podLabels: {team: inference}
  podAnnotations: {example.com/owner: inference}
  settings:
    worker: ["desktop.example.com:50051"]
    max_queue: 1000000
    rules:
      - {class: code, model: qwen2.5-coder}
      - {model: chat}
scorer:
  replicas: 2
  settings: {laya_threads: 2}
workers:
  - name: gpu
    device: cuda0+cuda1
    models:
      chat: {source: "owner/chat-GGUF:Q4_K_M", ctx: 16384, sampling: {mirostat: 2, temperature: 0}}
      qwen2.5-coder: {source: /models/coder.gguf}
    settings: {slots: 8, preload: false, state_memory: 2147483648, state_disk: 8GiB}
    resources:
      limits: {nvidia.com/gpu: 2}
    nodeSelector: {nvidia.com/gpu.present: "true"}
    tolerations: [{key: nvidia.com/gpu, operator: Exists}]
    runtimeClassName: nvidia
    priorityClassName: inference
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 8, targetRequests: 8}
    env: [{name: CUDA_VISIBLE_DEVICES, value: "0,1"}]
    volumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
    volumeMounts: [{name: models, mountPath: /models, readOnly: true}]
  - name: integrated
    device: vulkan0
    replicas: 0
    models:
      chat: {source: "owner/chat-GGUF:Q4_K_M"}
    topologySpreadConstraints: []
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
            - matchExpressions: [{key: example.com/vulkan, operator: Exists}]
  - name: cpu
    device: cpu
    replicas: 2
    image: example.com/layaway-worker-avx512:1
    models:
      chat: {source: "owner/chat-GGUF:Q4_K_M"}
    resources:
      requests: {cpu: "8"}
cache: {size: 200Gi, storageClass: shared}
auth: {existingSecret: keys}
tls: {existingSecret: tls}
hub: {existingSecret: hub}
networkPolicy:
  clients: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: apps}}}]
  scrapers: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
monitoring:
  serviceMonitor: {enabled: true, labels: {release: prometheus}}
  alerts: {enabled: true, labels: {release: prometheus}}
  dashboard: {enabled: true}
  prometheusAddress: http://prometheus-operated.monitoring.svc:9090
