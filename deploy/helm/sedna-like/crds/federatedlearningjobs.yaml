# Written by scripts/generate_crd.py. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: federatedlearningjobs.sedna-like.io
spec:
  group: sedna-like.io
  scope: Namespaced
  names:
    kind: FederatedLearningJob
    plural: federatedlearningjobs
    shortNames:
    - flj
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Round
      type: integer
      jsonPath: .status.round
    - name: Workers
      type: string
      jsonPath: .status.workers
    - name: Problem
      type: string
      jsonPath: .status.conditions[?(@.type=='Degraded')].reason
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: An aggregator and its workers, which train one model.
        required:
        - spec
        type: object
        properties:
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 52
                pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
          spec:
            description: The resource's `spec`.
            type: object
            properties:
              store:
                description: Where the job's rounds are kept.
                type: object
                properties:
                  url:
                    description: s3://bucket/prefix. The bucket must exist.
                    type: string
                    maxLength: 1024
                    pattern: ^s3://[^/]+(/.*)?$
                  credentialsSecret:
                    description: A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Each key becomes
                      a variable.
                    type: string
                    maxLength: 253
                    pattern: ^[-.a-z0-9]+$
                  endpoint:
                    description: The S3 server, if it is not Amazon's.
                    type: string
                    maxLength: 1024
                    pattern: ^https?://[^/@]+/?$
                  region:
                    description: The bucket's region.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  claim:
                    description: A PersistentVolumeClaim to keep the rounds in, in place of a bucket.
                    type: string
                    maxLength: 253
                    pattern: ^[-.a-z0-9]+$
              aggregator:
                description: The aggregator's settings. Its workers setting is the number of sites.
                type: object
                properties:
                  image:
                    description: The image. By default, the one that the operator was installed with.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  configMap:
                    description: A ConfigMap whose files appear in the working directory, /code.
                    type: string
                    maxLength: 253
                    pattern: ^([-.a-z0-9]|\{site\})+$
                  template:
                    description: A pod template to lay over ours. The main container is named aggregator
                      or worker.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  strategyParams:
                    description: Keywords for the strategy.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  hyperparameters:
                    description: Keywords for train() that the aggregator sends to every site, external
                      ones too.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  hyperparameterSchedule:
                    description: In their place, a function from the round's number to such keywords,
                      as file.py:Name.
                    type: string
                    maxLength: 4096
                    pattern: ^.+:[^:/.]+$
                  giveUpAfter:
                    description: Seconds without progress, such as a peer or the store being away, before
                      exiting with 1.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                    default: 86400
                  rounds:
                    description: How many rounds to train.
                    type: integer
                    minimum: 1
                    default: 10
                  quorum:
                    description: Updates that a round needs. By default, a majority of `workers` (or of
                      `sample_size`, or `buffer_size`), less those with no samples. It does not shrink
                      as workers vanish.
                    type: integer
                    minimum: 1
                  roundTimeout:
                    description: Seconds after which a round that has its quorum stops waiting for the
                      rest.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                    default: 3600
                  lostAfter:
                    description: Seconds without a connection after which a worker is no longer waited
                      for.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                    default: 60
                  forgetAfter:
                    description: Seconds without a connection after which a lost worker leaves the roster.
                      It may return.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                    default: 86400
                  strategy:
                    description: 'How updates are combined: fedavg, fedavgm, fedadam, fedyogi, fedadagrad,
                      fedprox, median, trimmed_mean, or file.py:Name.'
                    type: string
                    maxLength: 4096
                    minLength: 1
                    default: fedavg
                  initialModel:
                    description: 'The starting model: a .safetensors or .keras file, another job as STORE/JOB[@ROUND],
                      or a stored model as MODELS/NAME[@VERSION]. By default, the weights of the first
                      worker by name.'
                    type: string
                    maxLength: 4096
                    minLength: 1
                  seed:
                    description: The source of all the job's randomness.
                    type: integer
                    minimum: 0
                    default: 0
                  schema:
                    description: 'The job''s columns, categories, classes and scaling: a .toml file that
                      declares them, or a model''s file or STORE/JOB that has them. By default those of
                      initial_model, else the sites''.'
                    type: string
                    maxLength: 4096
                    minLength: 1
                  classes:
                    description: The text labels, in the order of their numbers. By default, the sites'
                      sorted union.
                    type: array
                    items:
                      type: string
                  standardize:
                    description: Scale every column by the mean and deviation of all sites, which then
                      share theirs.
                    type: boolean
                    default: false
                  sampleSize:
                    description: How many workers train in each round, chosen at random. By default, all.
                    type: integer
                    minimum: 1
                  afterRound:
                    description: A function that is given each round's Checkpoint, as file.py:Name.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  bestMetric:
                    description: The evaluation metric that decides the best round, such as max:accuracy
                      or min:loss.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  patience:
                    description: End the job early, after this many rounds without a new best.
                    type: integer
                    minimum: 1
                  keepLast:
                    description: Keep the models of only this many rounds, and of the best. By default,
                      all.
                    type: integer
                    minimum: 1
                  compression:
                    description: 'Send the trainable weights'' change, rounded: uploads as float16 or
                      int8, or both directions in about two bits a weight with strong. It is lossy.'
                    enum:
                    - float16
                    - int8
                    - strong
                    type: string
                  compressionStep:
                    description: How coarsely strong compression rounds, in multiples of a tensor's RMS
                      change.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                    default: 1.0
                  bufferSize:
                    description: 'Make rounds asynchronous: each closes with this many updates, while
                      slower workers train on for a later one. By default, a round waits for all.'
                    type: integer
                    minimum: 1
                  maxStaleness:
                    description: With buffer_size, drop an update whose base has fallen more than this
                      many rounds behind.
                    type: integer
                    minimum: 1
                    default: 100
                  secureAggregation:
                    description: Have workers mask their updates, so the aggregator reads only sums of
                      three or more.
                    type: boolean
                    default: false
                  secureRange:
                    description: With secure_aggregation, the most that a weight may change in one round
                      at one site.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                    default: 8.0
                  siteEpsilon:
                    description: Add noise to each round, so that all that a site has is hidden by differential
                      privacy with this budget. It needs site_delta, privacy_key and the strategy's clip_norm.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                  siteDelta:
                    description: The delta of site-level privacy, well below 1 / workers, such as 1e-5.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                  privacyKey:
                    description: The file with the secret behind that noise, outside the store. It is
                      made if it is absent.
                    type: string
                    maxLength: 4096
                    minLength: 1
                default: {}
              worker:
                description: What the sites share. Here and in a site, {site} stands for the site's name.
                type: object
                properties:
                  image:
                    description: The image. By default, the one that the operator was installed with.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  configMap:
                    description: A ConfigMap whose files appear in the working directory, /code.
                    type: string
                    maxLength: 253
                    pattern: ^([-.a-z0-9]|\{site\})+$
                  template:
                    description: A pod template to lay over ours. The main container is named aggregator
                      or worker.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  estimator:
                    description: The estimator, as file.py:Name or package.module:Name.
                    type: string
                    maxLength: 4096
                    pattern: ^.+:[^:/.]+$
                  trainData:
                    description: The data to train on, such as /data/train.npz.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  validData:
                    description: The data on which to evaluate each round's global model.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  hyperparameters:
                    description: Keywords for the estimator's train().
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  node:
                    description: The kubernetes.io/hostname of the node to run on.
                    type: string
                    maxLength: 253
                    pattern: ^([-.a-z0-9]|\{site\})+$
                  dataClaim:
                    description: A PersistentVolumeClaim to mount at /data, read-only.
                    type: string
                    maxLength: 253
                    pattern: ^([-.a-z0-9]|\{site\})+$
                  stateClaim:
                    description: A PersistentVolumeClaim to mount at /state, so that the worker's state
                      outlives its pod.
                    type: string
                    maxLength: 253
                    pattern: ^([-.a-z0-9]|\{site\})+$
                  useOutsideAddress:
                    description: Dial outside.address, for a node without the cluster's DNS or Services.
                    type: boolean
                  giveUpAfter:
                    description: Seconds without progress, such as a peer or the store being away, before
                      exiting with 1.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                  minCount:
                    description: Hold back categories, classes, statistics and metrics that rest on fewer
                      rows than this. It is 3 unless given, and 1 turns it off. Giving more than 1 also
                      withholds histograms and errors, and leaves out the rows of rare classes that the
                      job lacks.
                    type: integer
                    minimum: 1
                  withhold:
                    description: What must not leave this site. Of withheld errors, only the exception's
                      type leaves.
                    type: array
                    items:
                      enum:
                      - categories
                      - errors
                      - histograms
                      - metrics
                      - statistics
                      type: string
                  disclose:
                    description: What may leave although it would otherwise stay, such as the texts of
                      errors.
                    type: array
                    items:
                      enum:
                      - categories
                      - errors
                      - histograms
                      - metrics
                      - statistics
                      type: string
                  lockParams:
                    description: Keep this worker's own hyperparameters where the aggregator sends others.
                    type: boolean
                  auditLog:
                    description: A file to which each message is added, as a line of JSON, before it leaves
                      this site.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  requireSecureAggregation:
                    description: Take part only in a job with secure_aggregation, and never send an update
                      unmasked.
                    type: boolean
                  peers:
                    description: The hashes of the only keys with whose sites this one may be summed,
                      as `certs request` prints them. It implies require_secure_aggregation, as min_peers
                      does.
                    type: array
                    items:
                      type: string
                  minPeers:
                    description: How many other sites must be in each sum with this one.
                    type: integer
                    minimum: 1
                  epsilon:
                    description: Train by DP-SGD, so that each row has differential privacy. It caps what
                      the ledger may spend, over all jobs. It needs delta and ledger.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                  delta:
                    description: The delta of each job's privacy, well below 1 / rows, such as 1e-5.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                  ledger:
                    description: The file that records what this data set has spent. Keep it secret, and
                      for good.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  gradientClip:
                    description: With epsilon, the norm to which each row's gradient is shortened.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                  backend:
                    description: The backend's name, or file.py:Name. By default, the one that supports
                      the estimator.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  output:
                    description: 'Where to save the final model: a path or s3://. Its columns, classes
                      and scaling are written beside it, as OUTPUT.json.'
                    type: string
                    maxLength: 4096
                    minLength: 1
                  startAfresh:
                    description: Go on even if the state, or the ledger, that the job has relied on is
                      lost. Otherwise the worker stops. Nothing that is intact is discarded.
                    type: array
                    items:
                      enum:
                      - ledger
                      - state
                      type: string
                  label:
                    description: The column, or the array of an .npz, that holds the targets. Separate
                      several columns with commas.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  columnNames:
                    description: The names of all columns, in order, for a file without a header or an
                      .npz's x.
                    type: array
                    items:
                      type: string
                  features:
                    description: The columns to learn from. By default, all but the label.
                    type: array
                    items:
                      type: string
                  ignore:
                    description: Columns to leave out, such as an id.
                    type: array
                    items:
                      type: string
                  categories:
                    description: Columns, or the label, to read as text whatever they look like, such
                      as postcodes. All sites may see their values.
                    type: array
                    items:
                      type: string
                  missing:
                    description: 'What to do with empty cells: refuse, drop (the row), mean (of the column),
                      or a number.'
                    type: string
                    maxLength: 4096
                    minLength: 1
                  decimal:
                    description: The decimal mark, for a file that leaves it open.
                    enum:
                    - ','
                    - .
                    type: string
                  encoding:
                    description: The encoding of a text file that has no byte-order mark, such as windows-1252
                      or gbk.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  sheet:
                    description: The sheet of an Excel file. By default, the only visible one with the
                      label column.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  imageSize:
                    description: The height and width to which images are stretched.
                    type: array
                    items:
                      type: integer
                    maxItems: 2
                    minItems: 2
                  channels:
                    description: 3 reads images in colour, and 1 in grey.
                    type: integer
                    minimum: 1
                  pixelRange:
                    description: The values of black and of white.
                    type: array
                    items:
                      type: number
                    maxItems: 2
                    minItems: 2
                  fineTuneFrom:
                    description: 'The stored model to start from, as a path or s3://: a Keras file, a
                      TensorFlow checkpoint, a .safetensors or .pt file, a job''s round as STORE/JOB[@ROUND],
                      or MODELS/NAME[@VERSION].'
                    type: string
                    maxLength: 4096
                    minLength: 1
                default: {}
              sites:
                description: Each has a name, and whatever differs from worker.
                type: array
                items:
                  description: 'One site in the resource: its name, and the worker''s fields that differ
                    from the shared

                    ones.'
                  type: object
                  properties:
                    image:
                      description: The image. By default, the one that the operator was installed with.
                      type: string
                      maxLength: 4096
                      minLength: 1
                    configMap:
                      description: A ConfigMap whose files appear in the working directory, /code.
                      type: string
                      maxLength: 253
                      pattern: ^([-.a-z0-9]|\{site\})+$
                    template:
                      description: A pod template to lay over ours. The main container is named aggregator
                        or worker.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    estimator:
                      description: The estimator, as file.py:Name or package.module:Name.
                      type: string
                      maxLength: 4096
                      pattern: ^.+:[^:/.]+$
                    trainData:
                      description: The data to train on, such as /data/train.npz.
                      type: string
                      maxLength: 4096
                      minLength: 1
                    validData:
                      description: The data on which to evaluate each round's global model.
                      type: string
                      maxLength: 4096
                      minLength: 1
                    hyperparameters:
                      description: Keywords for the estimator's train().
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    node:
                      description: The kubernetes.io/hostname of the node to run on.
                      type: string
                      maxLength: 253
                      pattern: ^([-.a-z0-9]|\{site\})+$
                    dataClaim:
                      description: A PersistentVolumeClaim to mount at /data, read-only.
                      type: string
                      maxLength: 253
                      pattern: ^([-.a-z0-9]|\{site\})+$
                    stateClaim:
                      description: A PersistentVolumeClaim to mount at /state, so that the worker's state
                        outlives its pod.
                      type: string
                      maxLength: 253
                      pattern: ^([-.a-z0-9]|\{site\})+$
                    useOutsideAddress:
                      description: Dial outside.address, for a node without the cluster's DNS or Services.
                      type: boolean
                    giveUpAfter:
                      description: Seconds without progress, such as a peer or the store being away, before
                        exiting with 1.
                      type: number
                      exclusiveMinimum: true
                      minimum: 0
                    minCount:
                      description: Hold back categories, classes, statistics and metrics that rest on
                        fewer rows than this. It is 3 unless given, and 1 turns it off. Giving more than
                        1 also withholds histograms and errors, and leaves out the rows of rare classes
                        that the job lacks.
                      type: integer
                      minimum: 1
                    withhold:
                      description: What must not leave this site. Of withheld errors, only the exception's
                        type leaves.
                      type: array
                      items:
                        enum:
                        - categories
                        - errors
                        - histograms
                        - metrics
                        - statistics
                        type: string
                    disclose:
                      description: What may leave although it would otherwise stay, such as the texts
                        of errors.
                      type: array
                      items:
                        enum:
                        - categories
                        - errors
                        - histograms
                        - metrics
                        - statistics
                        type: string
                    lockParams:
                      description: Keep this worker's own hyperparameters where the aggregator sends others.
                      type: boolean
                    auditLog:
                      description: A file to which each message is added, as a line of JSON, before it
                        leaves this site.
                      type: string
                      maxLength: 4096
                      minLength: 1
                    requireSecureAggregation:
                      description: Take part only in a job with secure_aggregation, and never send an
                        update unmasked.
                      type: boolean
                    peers:
                      description: The hashes of the only keys with whose sites this one may be summed,
                        as `certs request` prints them. It implies require_secure_aggregation, as min_peers
                        does.
                      type: array
                      items:
                        type: string
                    minPeers:
                      description: How many other sites must be in each sum with this one.
                      type: integer
                      minimum: 1
                    epsilon:
                      description: Train by DP-SGD, so that each row has differential privacy. It caps
                        what the ledger may spend, over all jobs. It needs delta and ledger.
                      type: number
                      exclusiveMinimum: true
                      minimum: 0
                    delta:
                      description: The delta of each job's privacy, well below 1 / rows, such as 1e-5.
                      type: number
                      exclusiveMinimum: true
                      minimum: 0
                    ledger:
                      description: The file that records what this data set has spent. Keep it secret,
                        and for good.
                      type: string
                      maxLength: 4096
                      minLength: 1
                    gradientClip:
                      description: With epsilon, the norm to which each row's gradient is shortened.
                      type: number
                      exclusiveMinimum: true
                      minimum: 0
                    backend:
                      description: The backend's name, or file.py:Name. By default, the one that supports
                        the estimator.
                      type: string
                      maxLength: 4096
                      minLength: 1
                    output:
                      description: 'Where to save the final model: a path or s3://. Its columns, classes
                        and scaling are written beside it, as OUTPUT.json.'
                      type: string
                      maxLength: 4096
                      minLength: 1
                    startAfresh:
                      description: Go on even if the state, or the ledger, that the job has relied on
                        is lost. Otherwise the worker stops. Nothing that is intact is discarded.
                      type: array
                      items:
                        enum:
                        - ledger
                        - state
                        type: string
                    label:
                      description: The column, or the array of an .npz, that holds the targets. Separate
                        several columns with commas.
                      type: string
                      maxLength: 4096
                      minLength: 1
                    columnNames:
                      description: The names of all columns, in order, for a file without a header or
                        an .npz's x.
                      type: array
                      items:
                        type: string
                    features:
                      description: The columns to learn from. By default, all but the label.
                      type: array
                      items:
                        type: string
                    ignore:
                      description: Columns to leave out, such as an id.
                      type: array
                      items:
                        type: string
                    categories:
                      description: Columns, or the label, to read as text whatever they look like, such
                        as postcodes. All sites may see their values.
                      type: array
                      items:
                        type: string
                    missing:
                      description: 'What to do with empty cells: refuse, drop (the row), mean (of the
                        column), or a number.'
                      type: string
                      maxLength: 4096
                      minLength: 1
                    decimal:
                      description: The decimal mark, for a file that leaves it open.
                      enum:
                      - ','
                      - .
                      type: string
                    encoding:
                      description: The encoding of a text file that has no byte-order mark, such as windows-1252
                        or gbk.
                      type: string
                      maxLength: 4096
                      minLength: 1
                    sheet:
                      description: The sheet of an Excel file. By default, the only visible one with the
                        label column.
                      type: string
                      maxLength: 4096
                      minLength: 1
                    imageSize:
                      description: The height and width to which images are stretched.
                      type: array
                      items:
                        type: integer
                      maxItems: 2
                      minItems: 2
                    channels:
                      description: 3 reads images in colour, and 1 in grey.
                      type: integer
                      minimum: 1
                    pixelRange:
                      description: The values of black and of white.
                      type: array
                      items:
                        type: number
                      maxItems: 2
                      minItems: 2
                    fineTuneFrom:
                      description: 'The stored model to start from, as a path or s3://: a Keras file,
                        a TensorFlow checkpoint, a .safetensors or .pt file, a job''s round as STORE/JOB[@ROUND],
                        or MODELS/NAME[@VERSION].'
                      type: string
                      maxLength: 4096
                      minLength: 1
                    name:
                      description: The worker's name, in the store, the metrics and its certificate.
                      type: string
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    external:
                      description: The site runs its own worker, outside the cluster. It gets a certificate,
                        and no pod.
                      type: boolean
                      default: false
                  required:
                  - name
                maxItems: 1000
                minItems: 1
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - name
              outside:
                description: How sites outside the cluster reach the aggregator.
                type: object
                properties:
                  address:
                    description: HOST:PORT at which TCP from outside the cluster reaches the aggregator's
                      Service.
                    type: string
                    maxLength: 260
                    pattern: ^[^/ ]+:[0-9]{1,5}$
                  serviceType:
                    description: The Service's type. The address's port becomes a load balancer's port,
                      or the node port.
                    enum:
                    - ClusterIP
                    - LoadBalancer
                    - NodePort
                    default: LoadBalancer
                    type: string
                required:
                - address
              backoffLimit:
                description: How often a pod that fails is started again. Only its own failures count.
                type: integer
                minimum: 0
                maximum: 2147483647
                default: 6
              logFormat:
                description: How the pods write their logs.
                enum:
                - json
                - text
                default: text
                type: string
            required:
            - store
            - sites
            x-kubernetes-validations:
            - rule: has(self.store.url) != has(self.store.claim)
              message: give the store either a url or a claim
            - rule: '!has(self.store.url) || has(self.store.credentialsSecret)'
              message: a store with a url needs a credentialsSecret
            - rule: '!has(self.aggregator.quorum) || self.aggregator.quorum <= size(self.sites)'
              message: quorum cannot exceed the number of sites
            - rule: '!has(self.aggregator.sampleSize) || self.aggregator.sampleSize <= size(self.sites)'
              message: sampleSize cannot exceed the number of sites
            - rule: self.aggregator.strategy.contains(':') || self.aggregator.strategy.lowerAscii() in
                ['fedavg', 'fedavgm', 'fedadam', 'fedyogi', 'fedadagrad', 'fedprox', 'median', 'trimmed_mean']
              message: 'strategy is file.py:Name, or one of: fedavg, fedavgm, fedadam, fedyogi, fedadagrad,
                fedprox, median, trimmed_mean'
            - rule: 'has(self.aggregator.bestMetric) ? self.aggregator.bestMetric.matches(''^(max|min):.+'')
                : !has(self.aggregator.patience)'
              message: give bestMetric with its direction, such as max:accuracy or min:loss
            - rule: '!has(self.aggregator.hyperparameters) || !has(self.aggregator.hyperparameterSchedule)'
              message: give the aggregator either hyperparameters or a hyperparameterSchedule
            - rule: has(self.worker.estimator) || self.sites.all(s, s.external || has(s.estimator))
              message: give estimator in worker, or in every site
            - rule: has(self.worker.trainData) || self.sites.all(s, s.external || has(s.trainData))
              message: give trainData in worker, or in every site
            - rule: 'has(self.outside) || self.sites.all(s, !s.external && !(has(s.useOutsideAddress)
                ? s.useOutsideAddress : has(self.worker.useOutsideAddress) && self.worker.useOutsideAddress))'
              message: a site that joins from outside needs outside.address
          status:
            type: object
            properties:
              observedGeneration:
                type: integer
              phase:
                type: string
                enum:
                - Pending
                - Running
                - Succeeded
                - Failed
              round:
                type: integer
                description: The last round that is stored.
              workers:
                type: string
                description: Sites connected, out of all.
              conditions:
                type: array
                items:
                  type: object
                  properties:
                    type:
                      type: string
                    status:
                      type: string
                    reason:
                      type: string
                    message:
                      type: string
                    lastTransitionTime:
                      type: string
                    observedGeneration:
                      type: integer
                  required:
                  - type
                  - status
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
