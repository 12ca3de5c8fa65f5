# Written by Headrace. Change the config and write it again, or patch it from a kustomize overlay.
apiVersion: rabbitmq.com/v1beta1
kind: RabbitmqCluster
metadata:
  name: shop-rabbitmq
spec:
  # The fewest nodes on which a quorum queue survives losing one.
  replicas: 3
  # Writing this folder again keeps it. --rabbitmq-image changes it.
  image: rabbitmq:4.3-management
  # This and the storage are a starting point, not derived: size them for your longest backlog.
  resources:
    requests:
      cpu: '1'
      memory: 4Gi
    limits:
      memory: 4Gi
  persistence:
    storage: 20Gi
  rabbitmq:
    # From broker.url and broker.consumer_timeout.
    additionalConfig: |
      default_vhost = /
      consumer_timeout = 1800000
  affinity:
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm:
            labelSelector:
              matchLabels:
                app.kubernetes.io/name: shop-rabbitmq
            topologyKey: kubernetes.io/hostname
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shop-rabbitmq
  labels:
    app.kubernetes.io/name: shop-rabbitmq
    app.kubernetes.io/part-of: shop
    app.kubernetes.io/managed-by: headrace
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: shop-rabbitmq
  # Two of three are the majority.
  maxUnavailable: 1
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: shop-rabbitmq
  labels:
    app.kubernetes.io/name: shop-rabbitmq
    app.kubernetes.io/part-of: shop
    app.kubernetes.io/managed-by: headrace
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: shop-rabbitmq
  endpoints:
    - port: prometheus
      # /metrics adds all queues together.
      path: /metrics/per-object
      interval: 15s
