# Four clinics train on the demo's smartwatch recordings. It applies as it is, in any namespace.
apiVersion: sedna-like.io/v1
kind: FederatedLearningJob
metadata:
  name: smartwatch
spec:
  store:
    url: s3://models/federated
    endpoint: http://smartwatch-s3:9000
    credentialsSecret: smartwatch-s3
  aggregator:
    rounds: 10
  worker:
    estimator: sedna_like.demo.model:Exercise
    trainData: /data/train.npz
    validData: /data/valid.npz
    hyperparameters: {epochs: 2}
    # A real site has a dataClaim instead. These unpack their recordings from the image.
    template:
      spec:
        initContainers:
          - name: recordings
            workingDir: /data
            volumeMounts: [{name: data, mountPath: /data}]
            command:
              - python
              - -c
              - |
                import numpy as np
                from sedna_like.demo.smartwatch import SITES, UNSEEN_SUBJECTS, windows
                for name, subjects in [("train", SITES["{site}"]), ("valid", UNSEEN_SUBJECTS)]:
                    x, y = windows(subjects)
                    np.savez(name, x=x, y=y)
  sites:
    - name: clinic-1
    - name: clinic-2
    - name: clinic-3
    - name: clinic-4
---
# The rest is an S3 server for this trial only: its keys are public, and it forgets with its pod.
apiVersion: v1
kind: Secret
metadata:
  name: smartwatch-s3
stringData:
  AWS_ACCESS_KEY_ID: trial
  AWS_SECRET_ACCESS_KEY: only-for-this-trial
---
apiVersion: v1
kind: Service
metadata:
  name: smartwatch-s3
spec:
  selector: {app: smartwatch-s3}
  ports:
    - {port: 9000, targetPort: s3}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: smartwatch-s3
spec:
  selector:
    matchLabels: {app: smartwatch-s3}
  template:
    metadata:
      labels: {app: smartwatch-s3}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: minio
          image: quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z
          # MinIO takes a folder for a bucket.
          command: [sh, -c, 'mkdir -p /data/models && exec minio server /data --address "$POD_IP:9000"']
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: HOME, value: /tmp}
            - {name: MINIO_UPDATE, value: "off"}
            - {name: MINIO_CALLHOME_ENABLE, value: "off"}
            - {name: MINIO_BROWSER, value: "off"}
            - name: MINIO_ROOT_USER
              valueFrom: {secretKeyRef: {name: smartwatch-s3, key: AWS_ACCESS_KEY_ID}}
            - name: MINIO_ROOT_PASSWORD
              valueFrom: {secretKeyRef: {name: smartwatch-s3, key: AWS_SECRET_ACCESS_KEY}}
          ports:
            - {name: s3, containerPort: 9000}
          readinessProbe:
            httpGet: {path: /minio/health/cluster, port: s3}
            periodSeconds: 2
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
