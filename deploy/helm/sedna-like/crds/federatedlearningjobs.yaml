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
            description: 'The `spec` of a FederatedLearningJob on Kubernetes: its store, aggregator and
              sites.'
            type: object
            properties:
              store:
                description: The S3 bucket or the volume in which a job on Kubernetes keeps its checkpoints.
                type: object
                properties:
                  url:
                    description: The S3 location of the job's checkpoints, as s3://bucket/prefix. The
                      bucket must exist.
                    type: string
                    maxLength: 1024
                    pattern: ^s3://[^/]+(/.*)?$
                  credentialsSecret:
                    description: The name of a Secret with the AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
                      for the S3 bucket. Each of the Secret's keys becomes an environment variable of
                      the aggregator.
                    type: string
                    maxLength: 253
                    pattern: ^[-.a-z0-9]+$
                  serviceAccount:
                    description: The aggregator's ServiceAccount, whose role gives it access to the S3
                      bucket without keys.
                    type: string
                    maxLength: 253
                    pattern: ^[-.a-z0-9]+$
                  endpoint:
                    description: The URL of the S3 server, if it is not Amazon's.
                    type: string
                    maxLength: 1024
                    pattern: ^https?://[^/@]+/?$
                  region:
                    description: The region of the S3 bucket that holds the job's checkpoints.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  claim:
                    description: A PersistentVolumeClaim to keep the job's checkpoints in, instead of
                      an S3 bucket.
                    type: string
                    maxLength: 253
                    pattern: ^[-.a-z0-9]+$
              aggregator:
                description: The aggregator's settings and pod. The number of workers is taken from the
                  list of sites.
                type: object
                properties:
                  image:
                    description: The pod's container image. By default, the one that the operator was
                      installed with.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  configMap:
                    description: A ConfigMap whose files appear in the working directory, /code.
                    type: string
                    maxLength: 253
                    pattern: ^([-.a-z0-9]|\{site\})+$
                  stateClaim:
                    description: A PersistentVolumeClaim to mount at /state, for the files that must outlive
                      the pod. These are a worker's state and ledger, and the aggregator's privacyKey.
                    type: string
                    maxLength: 253
                    pattern: ^([-.a-z0-9]|\{site\})+$
                  template:
                    description: A Kubernetes pod template that is merged over the pod that is generated
                      for the job. To change the main container, give it the name aggregator or worker.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  strategyParams:
                    description: Keyword arguments for the aggregation strategy.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  hyperparameters:
                    description: Keyword arguments for the estimator's train(), which the aggregator sends
                      to every site. Sites outside the cluster get them too.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  hyperparameterSchedule:
                    description: A function, as file.py:Name, that returns each round's hyperparameters.
                      It takes the round's number, and returns keyword arguments for the estimator's train().
                      Give it instead of fixed hyperparameters.
                    type: string
                    maxLength: 4096
                    pattern: ^.+:[^:/.]+$
                  giveUpAfter:
                    description: Seconds without progress, as when a peer or the store is down, after
                      which the process gives up and exits with status 1.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                    default: 86400
                  rounds:
                    description: How many rounds to train. With 0, the workers only evaluate initial_model.
                    type: integer
                    minimum: 0
                    default: 10
                  analysis:
                    description: 'Compute an analysis from the totals of all sites'' rows, in place of
                      training: describe, regression, cox, kaplan_meier, trees, or file.py:Name. Its settings
                      are given as hyperparameters, and every worker must name the same analysis with
                      the same settings.'
                    type: string
                    maxLength: 4096
                    minLength: 1
                  quorum:
                    description: The fewest worker updates that a round needs in order to finish. By default,
                      it is a majority of `workers`, or of `sample_size` or `buffer_size` if set, not
                      counting workers that have no samples or only evaluate. It does not shrink when
                      workers disconnect.
                    type: integer
                    minimum: 1
                  roundTimeout:
                    description: Seconds from the start of a round after which it stops waiting for slow
                      workers, provided that it has its quorum of updates.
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
                    description: Seconds without a connection after which a worker is dropped from the
                      job. It may rejoin.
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
                    description: The model that the job starts from. Give a .safetensors or .keras file,
                      STORE/JOB[@ROUND] for a round of another job in its checkpoint store, or MODELS/NAME[@VERSION]
                      for a model in a model store. By default, the initial weights come from the worker
                      whose name sorts first.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  seed:
                    description: The random seed of the job, from which its random choices are derived.
                    type: integer
                    minimum: 0
                    default: 0
                  schema:
                    description: Where the job's columns, categories, classes and scaling come from. Give
                      a .toml file that declares them, or copy them from a model's file or from another
                      job, as STORE/JOB (its checkpoint store and its name). By default they come from
                      initial_model, or else from the sites' data.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  classes:
                    description: The class names, in the order of the model's outputs. By default, all
                      the class names that the sites report, sorted.
                    type: array
                    items:
                      type: string
                  standardize:
                    description: Standardise each input column by its mean and standard deviation over
                      all sites. To compute these, each site sends statistics of its own columns to the
                      aggregator.
                    type: boolean
                    default: false
                  sampleSize:
                    description: How many workers train in each round, chosen at random. By default, all.
                    type: integer
                    minimum: 1
                  afterRound:
                    description: A callback that is called with each finished round's Checkpoint, as file.py:Name.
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
                    description: End the job early, after this many rounds in which best_metric has not
                      improved.
                    type: integer
                    minimum: 1
                  keepLast:
                    description: Keep the stored models of only this many latest rounds, and of the best
                      round. By default, every round's model is kept.
                    type: integer
                    minimum: 1
                  compression:
                    description: Lossy compression of the changes to the trainable weights. float16 and
                      int8 compress only the workers' uploads. strong compresses uploads and downloads,
                      to about two bits a weight.
                    enum:
                    - float16
                    - int8
                    - strong
                    type: string
                  compressionStep:
                    description: The rounding step of strong compression, as a multiple of the root mean
                      square of each tensor's change. A larger step sends fewer bytes and loses more precision.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                    default: 1.0
                  bufferSize:
                    description: 'Make rounds asynchronous: a round finishes once this many updates have
                      arrived, and the updates of slower workers count in a later round. By default, a
                      round waits for all workers.'
                    type: integer
                    minimum: 1
                  maxStaleness:
                    description: With buffer_size, drop an update if the model that it was trained from
                      is more than this many rounds older than the current global model.
                    type: integer
                    minimum: 1
                    default: 100
                  secureAggregation:
                    description: Have workers mask their updates, metrics and column statistics, so that
                      the aggregator can read only the sum of three or more workers', and never a single
                      one's.
                    type: boolean
                    default: false
                  secureRange:
                    description: With secure_aggregation, the largest change that one site may make to
                      any one trainable weight in a round. A site whose update exceeds it, after any clipping,
                      reports an error.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                    default: 8.0
                  siteEpsilon:
                    description: The epsilon of site-level differential privacy, which adds noise to each
                      round to hide any one site's data. It needs site_delta, privacy_key and the strategy's
                      clip_norm.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                  siteDelta:
                    description: The delta of site-level (epsilon, delta) differential privacy, which
                      hides any one site's data. Keep it well below 1 / the number of workers, such as
                      1e-5.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                  privacyKey:
                    description: The file with the secret from which the noise of site-level privacy is
                      derived. Keep it outside the store. It is made if it is absent.
                    type: string
                    maxLength: 4096
                    minLength: 1
                default: {}
              worker:
                description: The default worker settings for all of the job's sites. Each site may override
                  them. In these defaults and in a site's own settings, the text {site} is replaced by
                  the site's name.
                type: object
                properties:
                  image:
                    description: The pod's container image. By default, the one that the operator was
                      installed with.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  configMap:
                    description: A ConfigMap whose files appear in the working directory, /code.
                    type: string
                    maxLength: 253
                    pattern: ^([-.a-z0-9]|\{site\})+$
                  stateClaim:
                    description: A PersistentVolumeClaim to mount at /state, for the files that must outlive
                      the pod. These are a worker's state and ledger, and the aggregator's privacyKey.
                    type: string
                    maxLength: 253
                    pattern: ^([-.a-z0-9]|\{site\})+$
                  template:
                    description: A Kubernetes pod template that is merged over the pod that is generated
                      for the job. To change the main container, give it the name aggregator or worker.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  estimator:
                    description: The user's model class that the worker trains, as file.py:Name or package.module:Name.
                    type: string
                    maxLength: 4096
                    pattern: ^.+:[^:/.]+$
                  trainData:
                    description: The data to train on, such as /data/train.npz. A site without it only
                      evaluates. To override that of spec.worker with none, give "".
                    type: string
                    maxLength: 4096
                  validData:
                    description: The data on which to evaluate each round's global model.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  hyperparameters:
                    description: Keyword arguments that the worker passes to its estimator's train() in
                      each round.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  node:
                    description: The Kubernetes node that must run the worker's pod, by its kubernetes.io/hostname
                      label.
                    type: string
                    maxLength: 253
                    pattern: ^([-.a-z0-9]|\{site\})+$
                  dataClaim:
                    description: A PersistentVolumeClaim to mount at /data, read-only.
                    type: string
                    maxLength: 253
                    pattern: ^([-.a-z0-9]|\{site\})+$
                  useOutsideAddress:
                    description: Whether the worker connects to the aggregator's external address, spec.outside.address.
                      Use it on a node that cannot reach the cluster's DNS or Services.
                    type: boolean
                  giveUpAfter:
                    description: Seconds without progress, as when a peer or the store is down, after
                      which the process gives up and exits with status 1.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                  minCount:
                    description: Do not send the aggregator any category value, class name, column statistic
                      or metric that comes from fewer of this site's rows than this. The default is 3,
                      and 1 turns the rule off. Setting it explicitly above 1 also withholds histograms
                      and error messages, and drops the rows of rare classes that are not among the job's
                      classes.
                    type: integer
                    minimum: 1
                  withhold:
                    description: The kinds of information, such as metrics or error messages, that this
                      site must not send to the aggregator. If errors are withheld, a failure is reported
                      only by its exception's type.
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
                    description: The kinds of information to send to the aggregator even though the defaults
                      or other privacy settings would withhold them, such as the full text of errors,
                      or this site's own metrics in a job with secure_aggregation.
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
                    description: Keep the hyperparameters that this worker has set, even if the aggregator
                      sends other values for them. A site that requires secure aggregation then also refuses
                      any that it has not set.
                    type: boolean
                  auditLog:
                    description: A file in which each message is logged as a line of JSON, before it leaves
                      this site or, if it is from the aggregator, before the site acts on it.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  requireSecureAggregation:
                    description: Take part only in a job with secure_aggregation, and never send an update,
                      a metric or a column statistic unmasked, unless `disclose` names it.
                    type: boolean
                  peers:
                    description: The only other sites whose updates secure aggregation may sum with this
                      site's. Give the hash of each site's public key, as `certs request` prints it. Like
                      min_peers, this setting implies require_secure_aggregation.
                    type: array
                    items:
                      type: string
                  minPeers:
                    description: The fewest other sites whose updates secure aggregation must sum with
                      this site's.
                    type: integer
                    minimum: 1
                  epsilon:
                    description: Train with DP-SGD, so that each row has differential privacy with this
                      epsilon. It is the total budget for all the jobs that the ledger file records. It
                      needs delta and ledger.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                  delta:
                    description: The delta of DP-SGD's differential privacy in each job, well below 1
                      / rows, such as 1e-5.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                  ledger:
                    description: The file that records how much of the privacy budget has been spent on
                      this data set. Keep it secret, and never delete it.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  gradientClip:
                    description: With epsilon, the norm to which DP-SGD clips each row's gradient.
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                  backend:
                    description: 'The framework backend that runs the model: torch, tensorflow, keras,
                      numpy, or your own as file.py:Name. By default, it is detected from the estimator.'
                    type: string
                    maxLength: 4096
                    minLength: 1
                  output:
                    description: 'Where to save the final model: a path or an s3:// URL. The model''s
                      columns, classes and scaling are written beside it, in a file with the same name
                      plus .json.'
                    type: string
                    maxLength: 4096
                    minLength: 1
                  startAfresh:
                    description: 'What the worker may start again from scratch if it has been lost: its
                      saved local state, or its privacy ledger. By default, such a loss stops the worker.
                      Intact files are never discarded.'
                    type: array
                    items:
                      enum:
                      - ledger
                      - state
                      type: string
                  label:
                    description: The column, or the array of an .npz, that holds the targets. Separate
                      several columns with commas. For images with segmentation masks, it is the masks'
                      folder or the ending of their names, which is needed only if that is not a usual
                      one, such as masks.
                    type: string
                    maxLength: 4096
                    minLength: 1
                  columnNames:
                    description: The names of all columns, in order, for a table without a header row
                      or for the array x of an .npz file.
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
                    description: The columns to read as categories (text) even if they look like numbers,
                      such as postcodes. The label column may be one of them. Their distinct values may
                      be shared with all sites.
                    type: array
                    items:
                      type: string
                  text:
                    description: The columns of free text, such as notes or reviews. They reach the estimator
                      as strings, in this order. Neither their names nor their cells enter the job's schema
                      or leave the site.
                    type: array
                    items:
                      type: string
                  missing:
                    description: 'What to do with empty cells: refuse, drop (the row), mean (of the column),
                      a number, or keep (as NaN). By default they are refused, but kept for an analysis
                      that takes gaps.'
                    type: string
                    maxLength: 4096
                    minLength: 1
                  decimal:
                    description: The decimal mark of a table's numbers, for a file in which it is ambiguous.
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
                    description: 'The number of channels with which images are read: 3 for colour, or
                      1 for grey.'
                    type: integer
                    minimum: 1
                  pixelRange:
                    description: The pixel values to which black and white are scaled when images are
                      read.
                    type: array
                    items:
                      type: number
                    maxItems: 2
                    minItems: 2
                  maskValues:
                    description: 'What stands for class 0, 1, 2 and so on in segmentation masks: for each,
                      a grey level or palette index such as 128, a range such as 128-255, or a colour
                      such as #ff0000. Masks of class numbers, or in black and white, need none.'
                    type: array
                    items:
                      type: string
                  fineTuneFrom:
                    description: The saved model whose weights training starts from, as a path or an s3://
                      URL. Give a Keras file, a TensorFlow checkpoint, or a .safetensors or .pt file.
                      Or give STORE/JOB[@ROUND] for a round of a job in its checkpoint store, or MODELS/NAME[@VERSION]
                      for a model in a model store.
                    type: string
                    maxLength: 4096
                    minLength: 1
                default: {}
              sites:
                description: The job's sites. Each has a name, and may override any setting in spec.worker.
                type: array
                items:
                  description: 'One site of a FederatedLearningJob: its name, and its overrides of the
                    worker settings.'
                  type: object
                  properties:
                    image:
                      description: The pod's container image. By default, the one that the operator was
                        installed with.
                      type: string
                      maxLength: 4096
                      minLength: 1
                    configMap:
                      description: A ConfigMap whose files appear in the working directory, /code.
                      type: string
                      maxLength: 253
                      pattern: ^([-.a-z0-9]|\{site\})+$
                    stateClaim:
                      description: A PersistentVolumeClaim to mount at /state, for the files that must
                        outlive the pod. These are a worker's state and ledger, and the aggregator's privacyKey.
                      type: string
                      maxLength: 253
                      pattern: ^([-.a-z0-9]|\{site\})+$
                    template:
                      description: A Kubernetes pod template that is merged over the pod that is generated
                        for the job. To change the main container, give it the name aggregator or worker.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    estimator:
                      description: The user's model class that the worker trains, as file.py:Name or package.module:Name.
                      type: string
                      maxLength: 4096
                      pattern: ^.+:[^:/.]+$
                    trainData:
                      description: The data to train on, such as /data/train.npz. A site without it only
                        evaluates. To override that of spec.worker with none, give "".
                      type: string
                      maxLength: 4096
                    validData:
                      description: The data on which to evaluate each round's global model.
                      type: string
                      maxLength: 4096
                      minLength: 1
                    hyperparameters:
                      description: Keyword arguments that the worker passes to its estimator's train()
                        in each round.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    node:
                      description: The Kubernetes node that must run the worker's pod, by its kubernetes.io/hostname
                        label.
                      type: string
                      maxLength: 253
                      pattern: ^([-.a-z0-9]|\{site\})+$
                    dataClaim:
                      description: A PersistentVolumeClaim to mount at /data, read-only.
                      type: string
                      maxLength: 253
                      pattern: ^([-.a-z0-9]|\{site\})+$
                    useOutsideAddress:
                      description: Whether the worker connects to the aggregator's external address, spec.outside.address.
                        Use it on a node that cannot reach the cluster's DNS or Services.
                      type: boolean
                    giveUpAfter:
                      description: Seconds without progress, as when a peer or the store is down, after
                        which the process gives up and exits with status 1.
                      type: number
                      exclusiveMinimum: true
                      minimum: 0
                    minCount:
                      description: Do not send the aggregator any category value, class name, column statistic
                        or metric that comes from fewer of this site's rows than this. The default is
                        3, and 1 turns the rule off. Setting it explicitly above 1 also withholds histograms
                        and error messages, and drops the rows of rare classes that are not among the
                        job's classes.
                      type: integer
                      minimum: 1
                    withhold:
                      description: The kinds of information, such as metrics or error messages, that this
                        site must not send to the aggregator. If errors are withheld, a failure is reported
                        only by its exception's type.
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
                      description: The kinds of information to send to the aggregator even though the
                        defaults or other privacy settings would withhold them, such as the full text
                        of errors, or this site's own metrics in a job with secure_aggregation.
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
                      description: Keep the hyperparameters that this worker has set, even if the aggregator
                        sends other values for them. A site that requires secure aggregation then also
                        refuses any that it has not set.
                      type: boolean
                    auditLog:
                      description: A file in which each message is logged as a line of JSON, before it
                        leaves this site or, if it is from the aggregator, before the site acts on it.
                      type: string
                      maxLength: 4096
                      minLength: 1
                    requireSecureAggregation:
                      description: Take part only in a job with secure_aggregation, and never send an
                        update, a metric or a column statistic unmasked, unless `disclose` names it.
                      type: boolean
                    peers:
                      description: The only other sites whose updates secure aggregation may sum with
                        this site's. Give the hash of each site's public key, as `certs request` prints
                        it. Like min_peers, this setting implies require_secure_aggregation.
                      type: array
                      items:
                        type: string
                    minPeers:
                      description: The fewest other sites whose updates secure aggregation must sum with
                        this site's.
                      type: integer
                      minimum: 1
                    epsilon:
                      description: Train with DP-SGD, so that each row has differential privacy with this
                        epsilon. It is the total budget for all the jobs that the ledger file records.
                        It needs delta and ledger.
                      type: number
                      exclusiveMinimum: true
                      minimum: 0
                    delta:
                      description: The delta of DP-SGD's differential privacy in each job, well below
                        1 / rows, such as 1e-5.
                      type: number
                      exclusiveMinimum: true
                      minimum: 0
                    ledger:
                      description: The file that records how much of the privacy budget has been spent
                        on this data set. Keep it secret, and never delete it.
                      type: string
                      maxLength: 4096
                      minLength: 1
                    gradientClip:
                      description: With epsilon, the norm to which DP-SGD clips each row's gradient.
                      type: number
                      exclusiveMinimum: true
                      minimum: 0
                    backend:
                      description: 'The framework backend that runs the model: torch, tensorflow, keras,
                        numpy, or your own as file.py:Name. By default, it is detected from the estimator.'
                      type: string
                      maxLength: 4096
                      minLength: 1
                    output:
                      description: 'Where to save the final model: a path or an s3:// URL. The model''s
                        columns, classes and scaling are written beside it, in a file with the same name
                        plus .json.'
                      type: string
                      maxLength: 4096
                      minLength: 1
                    startAfresh:
                      description: 'What the worker may start again from scratch if it has been lost:
                        its saved local state, or its privacy ledger. By default, such a loss stops the
                        worker. Intact files are never discarded.'
                      type: array
                      items:
                        enum:
                        - ledger
                        - state
                        type: string
                    label:
                      description: The column, or the array of an .npz, that holds the targets. Separate
                        several columns with commas. For images with segmentation masks, it is the masks'
                        folder or the ending of their names, which is needed only if that is not a usual
                        one, such as masks.
                      type: string
                      maxLength: 4096
                      minLength: 1
                    columnNames:
                      description: The names of all columns, in order, for a table without a header row
                        or for the array x of an .npz file.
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
                      description: The columns to read as categories (text) even if they look like numbers,
                        such as postcodes. The label column may be one of them. Their distinct values
                        may be shared with all sites.
                      type: array
                      items:
                        type: string
                    text:
                      description: The columns of free text, such as notes or reviews. They reach the
                        estimator as strings, in this order. Neither their names nor their cells enter
                        the job's schema or leave the site.
                      type: array
                      items:
                        type: string
                    missing:
                      description: 'What to do with empty cells: refuse, drop (the row), mean (of the
                        column), a number, or keep (as NaN). By default they are refused, but kept for
                        an analysis that takes gaps.'
                      type: string
                      maxLength: 4096
                      minLength: 1
                    decimal:
                      description: The decimal mark of a table's numbers, for a file in which it is ambiguous.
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
                      description: 'The number of channels with which images are read: 3 for colour, or
                        1 for grey.'
                      type: integer
                      minimum: 1
                    pixelRange:
                      description: The pixel values to which black and white are scaled when images are
                        read.
                      type: array
                      items:
                        type: number
                      maxItems: 2
                      minItems: 2
                    maskValues:
                      description: 'What stands for class 0, 1, 2 and so on in segmentation masks: for
                        each, a grey level or palette index such as 128, a range such as 128-255, or a
                        colour such as #ff0000. Masks of class numbers, or in black and white, need none.'
                      type: array
                      items:
                        type: string
                    fineTuneFrom:
                      description: The saved model whose weights training starts from, as a path or an
                        s3:// URL. Give a Keras file, a TensorFlow checkpoint, or a .safetensors or .pt
                        file. Or give STORE/JOB[@ROUND] for a round of a job in its checkpoint store,
                        or MODELS/NAME[@VERSION] for a model in a model store.
                      type: string
                      maxLength: 4096
                      minLength: 1
                    name:
                      description: The site's worker name, as it appears in checkpoints, metrics and its
                        TLS certificate.
                      type: string
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    external:
                      description: Whether the site runs its own worker outside the Kubernetes cluster.
                        Such a site is issued a TLS certificate, but no pod is created for it.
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
                    description: The type of the Kubernetes Service that exposes the aggregator. A LoadBalancer
                      or a NodePort Service is exposed on the port given in outside.address.
                    enum:
                    - ClusterIP
                    - LoadBalancer
                    - NodePort
                    default: LoadBalancer
                    type: string
                required:
                - address
              backoffLimit:
                description: How many times a failed pod is restarted. Evictions and other disruptions
                  do not count.
                type: integer
                minimum: 0
                maximum: 2147483647
                default: 6
              logFormat:
                description: 'The format of the pods'' logs: plain text, or one JSON object per line.'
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
            - rule: '!has(self.store.url) || has(self.store.credentialsSecret) || has(self.store.serviceAccount)'
              message: a store with a url needs a credentialsSecret or a serviceAccount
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
            - rule: self.aggregator.rounds > 0 || has(self.aggregator.initialModel)
              message: with 0 rounds, give the initialModel that the sites are to evaluate
            - rule: '!has(self.aggregator.hyperparameters) || !has(self.aggregator.hyperparameterSchedule)'
              message: give the aggregator either hyperparameters or a hyperparameterSchedule
            - rule: has(self.aggregator.analysis) || has(self.worker.estimator) || self.sites.all(s, s.external
                || has(s.estimator))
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
