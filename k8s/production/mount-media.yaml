apiVersion: apps/v1
kind: Deployment
metadata:
  name: studio-video
spec:
  template:
    spec:
      securityContext:
        # The workers run as user 10001, which could not write to a volume that root owns.
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: worker
          volumeMounts:
            - name: media
              mountPath: /media
      volumes:
        - name: media
          persistentVolumeClaim:
            claimName: media
