# Written by Headrace. Change the config and write it again, or patch it from a kustomize overlay.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shop
resources:
  - config.yaml
  - rabbitmq.yaml
  - declare.yaml
  - shop-orders.yaml
  - shop-notifications.yaml
  - monitoring.yaml
  - dashboard.yaml
configurations:
  - kustomizeconfig.yaml
