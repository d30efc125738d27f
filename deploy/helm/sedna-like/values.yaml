images:
  # Where you pushed sedna-like-aggregator and sedna-like-worker. Empty, if the nodes have them.
  registry: ""
  # By default, the chart's appVersion.
  tag: ""
  # Names of Secrets with which to pull the operator's image.
  pullSecrets: []

# The operator of FederatedLearningJobs. A cluster with only a hub or a site needs none.
operator:
  enabled: true

# The one namespace to serve, under a Role. Empty serves all, under a ClusterRole.
watchNamespace: ""

# Leave the user and group of all pods to the cluster, as OpenShift demands.
anyUser: false

# The operator's log: text or json.
logFormat: text

resources:
  requests: {cpu: 50m, memory: 192Mi}
nodeSelector: {}
tolerations: []

# Jobs admit Prometheus only from a namespace with the label sedna-like.io/metrics=allowed.
monitoring:
  # PodMonitors and a PrometheusRule. They need the Prometheus Operator.
  prometheusOperator: false
  # The labels by which your Prometheus selects those.
  labels: {}
  # The dashboard, in a ConfigMap for Grafana's sidecar.
  dashboard: false

# `sedna-like serve`, as a Deployment with a Service: gRPC on port 7364, and HTTP on 8000.
serve:
  enabled: false
  replicas: 1
  # Its flags, such as [--models=s3://bucket/models, --model=big@production].
  args: []
  # A Secret with ca.crt, tls.crt and tls.key. Without one, add --insecure to args.
  tlsSecret: ""
  # By default, the worker's image.
  image: ""
  # A Secret whose keys become variables, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL.
  envSecret: ""
  # A ServiceAccount of yours, such as one whose role may read the bucket in place of keys.
  serviceAccount: ""
  # A ConfigMap whose files appear in the working directory, /code.
  configMap: ""
  # A PersistentVolumeClaim to mount at /data.
  claim: ""
  resources:
    requests: {cpu: 500m, memory: 1Gi}

# `sedna-like incremental`, as a CronJob. The other values are as for serve.
incremental:
  enabled: false
  schedule: "*/10 * * * *"
  # Such as [--models=s3://bucket/models, --model=big@production, --new-data=/data/labelled].
  args: []
  image: ""
  envSecret: ""
  serviceAccount: ""
  configMap: ""
  claim: ""
  resources:
    requests: {cpu: 500m, memory: 1Gi}

# `sedna-like hub`, with a Service on port 7363. The values without a comment are as for serve.
hub:
  enabled: false
  # Further flags, such as [--store=s3://bucket/hub, --max-jobs=20].
  args: []
  # A Secret with the files of certs/aggregator, from `sedna-like certs --federation`.
  tlsSecret: ""
  # A PersistentVolumeClaim to mount at /data. The store is /data/store, unless args name another.
  claim: ""
  # The Service's type. For sites outside the cluster, give LoadBalancer or NodePort.
  serviceType: ClusterIP
  # Put the console on the Service's port 8080 too, for admins' certificates. By default it is on the
  # pod's loopback address, which only `kubectl port-forward` reaches.
  exposeConsole: false
  # By default, the aggregator's image.
  image: ""
  envSecret: ""
  serviceAccount: ""
  resources:
    requests: {cpu: 250m, memory: 512Mi}

# `sedna-like site run`. The values without a comment are as for serve.
site:
  enabled: false
  # The text of site.toml, as from --set-file. Its tls_dir is /tls, and the data is under /data.
  config: ""
  # A Secret with the files of certs/workers/NAME.
  tlsSecret: ""
  # A PersistentVolumeClaim for the site's folder: its decisions, ledgers, audit log and outputs.
  stateClaim: ""
  # A PersistentVolumeClaim with the data, to mount at /data, read-only.
  claim: ""
  image: ""
  envSecret: ""
  serviceAccount: ""
  resources:
    requests: {cpu: 500m, memory: 1Gi}
