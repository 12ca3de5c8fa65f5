apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: media
spec:
  # The workers run on many nodes at once, so this needs a storage class that they can share.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 500Gi
