# A production overlay of ../video. It is written by hand, and stays as it is when that folder is written again.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: studio
namePrefix: prod-

resources:
  - ../video
  - media.yaml

images:
  - name: example.com/studio
    newTag: "1.4.2"

labels:
  - pairs:
      environment: production
    includeTemplates: true

patches:
  - path: mount-media.yaml
