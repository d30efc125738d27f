from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WorkerMessage(_message.Message):
    __slots__ = ("chunk", "hello", "ready", "fetch", "offer", "evaluation", "failure", "goodbye", "probe", "answer", "relayed_record", "progress")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    RELAYED_RECORD_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    chunk: Chunk
    hello: Hello
    ready: Ready
    fetch: Fetch
    offer: Offer
    evaluation: Evaluation
    failure: Failure
    goodbye: Goodbye
    probe: Probe
    answer: Answer
    relayed_record: RelayedRecord
    progress: Progress
    def __init__(self, chunk: _Optional[_Union[Chunk, _Mapping]] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., fetch: _Optional[_Union[Fetch, _Mapping]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., evaluation: _Optional[_Union[Evaluation, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., goodbye: _Optional[_Union[Goodbye, _Mapping]] = ..., probe: _Optional[_Union[Probe, _Mapping]] = ..., answer: _Optional[_Union[Answer, _Mapping]] = ..., relayed_record: _Optional[_Union[RelayedRecord, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ...) -> None: ...

class AggregatorMessage(_message.Message):
    __slots__ = ("chunk", "welcome", "task", "expired", "proceed", "verdict", "refusal", "notice", "probe", "query", "progress")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    EXPIRED_FIELD_NUMBER: _ClassVar[int]
    PROCEED_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    chunk: Chunk
    welcome: Welcome
    task: Task
    expired: Expired
    proceed: Proceed
    verdict: Verdict
    refusal: Refusal
    notice: Notice
    probe: Probe
    query: Query
    progress: Progress
    def __init__(self, chunk: _Optional[_Union[Chunk, _Mapping]] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., task: _Optional[_Union[Task, _Mapping]] = ..., expired: _Optional[_Union[Expired, _Mapping]] = ..., proceed: _Optional[_Union[Proceed, _Mapping]] = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., notice: _Optional[_Union[Notice, _Mapping]] = ..., probe: _Optional[_Union[Probe, _Mapping]] = ..., query: _Optional[_Union[Query, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol_version", "job", "name", "instance", "evaluates", "data_description", "requires_masking", "is_relay", "job_id", "disclosed", "withheld", "min_peers", "only_evaluates", "analysis")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    EVALUATES_FIELD_NUMBER: _ClassVar[int]
    DATA_DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    REQUIRES_MASKING_FIELD_NUMBER: _ClassVar[int]
    IS_RELAY_FIELD_NUMBER: _ClassVar[int]
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    DISCLOSED_FIELD_NUMBER: _ClassVar[int]
    WITHHELD_FIELD_NUMBER: _ClassVar[int]
    MIN_PEERS_FIELD_NUMBER: _ClassVar[int]
    ONLY_EVALUATES_FIELD_NUMBER: _ClassVar[int]
    ANALYSIS_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    job: str
    name: str
    instance: str
    evaluates: bool
    data_description: bytes
    requires_masking: bool
    is_relay: bool
    job_id: str
    disclosed: _containers.RepeatedScalarFieldContainer[str]
    withheld: _containers.RepeatedScalarFieldContainer[str]
    min_peers: int
    only_evaluates: bool
    analysis: bytes
    def __init__(self, protocol_version: _Optional[int] = ..., job: _Optional[str] = ..., name: _Optional[str] = ..., instance: _Optional[str] = ..., evaluates: bool = ..., data_description: _Optional[bytes] = ..., requires_masking: bool = ..., is_relay: bool = ..., job_id: _Optional[str] = ..., disclosed: _Optional[_Iterable[str]] = ..., withheld: _Optional[_Iterable[str]] = ..., min_peers: _Optional[int] = ..., only_evaluates: bool = ..., analysis: _Optional[bytes] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("number", "request")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    number: int
    request: bytes
    def __init__(self, number: _Optional[int] = ..., request: _Optional[bytes] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("number", "data_description", "sums", "masked", "packed_sums", "votes")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    DATA_DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    SUMS_FIELD_NUMBER: _ClassVar[int]
    MASKED_FIELD_NUMBER: _ClassVar[int]
    PACKED_SUMS_FIELD_NUMBER: _ClassVar[int]
    VOTES_FIELD_NUMBER: _ClassVar[int]
    number: int
    data_description: bytes
    sums: bytes
    masked: bytes
    packed_sums: Payload
    votes: _containers.RepeatedCompositeFieldContainer[Vote]
    def __init__(self, number: _Optional[int] = ..., data_description: _Optional[bytes] = ..., sums: _Optional[bytes] = ..., masked: _Optional[bytes] = ..., packed_sums: _Optional[_Union[Payload, _Mapping]] = ..., votes: _Optional[_Iterable[_Union[Vote, _Mapping]]] = ...) -> None: ...

class Vote(_message.Message):
    __slots__ = ("first_site", "sites", "data_description", "layout")
    FIRST_SITE_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    DATA_DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    first_site: str
    sites: int
    data_description: bytes
    layout: Ready
    def __init__(self, first_site: _Optional[str] = ..., sites: _Optional[int] = ..., data_description: _Optional[bytes] = ..., layout: _Optional[_Union[Ready, _Mapping]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("schema", "seed", "required_hyperparameters", "is_masked", "relay_terms", "declares_categories", "job_id", "frozen_positions", "mixes_rounds", "result_layout")
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
    IS_MASKED_FIELD_NUMBER: _ClassVar[int]
    RELAY_TERMS_FIELD_NUMBER: _ClassVar[int]
    DECLARES_CATEGORIES_FIELD_NUMBER: _ClassVar[int]
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    FROZEN_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    MIXES_ROUNDS_FIELD_NUMBER: _ClassVar[int]
    RESULT_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    schema: bytes
    seed: int
    required_hyperparameters: _containers.RepeatedScalarFieldContainer[str]
    is_masked: bool
    relay_terms: RelayTerms
    declares_categories: bool
    job_id: str
    frozen_positions: _containers.RepeatedScalarFieldContainer[int]
    mixes_rounds: bool
    result_layout: Ready
    def __init__(self, schema: _Optional[bytes] = ..., seed: _Optional[int] = ..., required_hyperparameters: _Optional[_Iterable[str]] = ..., is_masked: bool = ..., relay_terms: _Optional[_Union[RelayTerms, _Mapping]] = ..., declares_categories: bool = ..., job_id: _Optional[str] = ..., frozen_positions: _Optional[_Iterable[int]] = ..., mixes_rounds: bool = ..., result_layout: _Optional[_Union[Ready, _Mapping]] = ...) -> None: ...

class RelayTerms(_message.Message):
    __slots__ = ("seed", "rounds", "best_metric", "patience", "needs_roles", "layout")
    SEED_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    BEST_METRIC_FIELD_NUMBER: _ClassVar[int]
    PATIENCE_FIELD_NUMBER: _ClassVar[int]
    NEEDS_ROLES_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    seed: int
    rounds: int
    best_metric: str
    patience: int
    needs_roles: bool
    layout: Ready
    def __init__(self, seed: _Optional[int] = ..., rounds: _Optional[int] = ..., best_metric: _Optional[str] = ..., patience: _Optional[int] = ..., needs_roles: bool = ..., layout: _Optional[_Union[Ready, _Mapping]] = ...) -> None: ...

class RelayedSites(_message.Message):
    __slots__ = ("rejected", "absent", "scores", "has_no_evaluators", "metric_samples")
    class RejectedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class AbsentEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class MetricSamplesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    REJECTED_FIELD_NUMBER: _ClassVar[int]
    ABSENT_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    HAS_NO_EVALUATORS_FIELD_NUMBER: _ClassVar[int]
    METRIC_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    rejected: _containers.ScalarMap[str, str]
    absent: _containers.ScalarMap[str, str]
    scores: _containers.RepeatedCompositeFieldContainer[SiteScore]
    has_no_evaluators: bool
    metric_samples: _containers.ScalarMap[str, int]
    def __init__(self, rejected: _Optional[_Mapping[str, str]] = ..., absent: _Optional[_Mapping[str, str]] = ..., scores: _Optional[_Iterable[_Union[SiteScore, _Mapping]]] = ..., has_no_evaluators: bool = ..., metric_samples: _Optional[_Mapping[str, int]] = ...) -> None: ...

class RelayedRecord(_message.Message):
    __slots__ = ("name", "site_record")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SITE_RECORD_FIELD_NUMBER: _ClassVar[int]
    name: str
    site_record: bytes
    def __init__(self, name: _Optional[str] = ..., site_record: _Optional[bytes] = ...) -> None: ...

class SiteScore(_message.Message):
    __slots__ = ("name", "samples", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    samples: int
    value: float
    def __init__(self, name: _Optional[str] = ..., samples: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ("layout", "roles_assumed", "framework", "adapted", "has_loaded_model", "votes", "site_record")
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    ROLES_ASSUMED_FIELD_NUMBER: _ClassVar[int]
    FRAMEWORK_FIELD_NUMBER: _ClassVar[int]
    ADAPTED_FIELD_NUMBER: _ClassVar[int]
    HAS_LOADED_MODEL_FIELD_NUMBER: _ClassVar[int]
    VOTES_FIELD_NUMBER: _ClassVar[int]
    SITE_RECORD_FIELD_NUMBER: _ClassVar[int]
    layout: _containers.RepeatedCompositeFieldContainer[Tensor]
    roles_assumed: bool
    framework: str
    adapted: _containers.RepeatedCompositeFieldContainer[AdaptedLayer]
    has_loaded_model: bool
    votes: _containers.RepeatedCompositeFieldContainer[Vote]
    site_record: bytes
    def __init__(self, layout: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., roles_assumed: bool = ..., framework: _Optional[str] = ..., adapted: _Optional[_Iterable[_Union[AdaptedLayer, _Mapping]]] = ..., has_loaded_model: bool = ..., votes: _Optional[_Iterable[_Union[Vote, _Mapping]]] = ..., site_record: _Optional[bytes] = ...) -> None: ...

class AdaptedLayer(_message.Message):
    __slots__ = ("name", "digest")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    name: str
    digest: str
    def __init__(self, name: _Optional[str] = ..., digest: _Optional[str] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("shape", "dtype", "role", "name", "digest")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    role: str
    name: str
    digest: str
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., role: _Optional[str] = ..., name: _Optional[str] = ..., digest: _Optional[str] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("reason", "job_failed")
    REASON_FIELD_NUMBER: _ClassVar[int]
    JOB_FAILED_FIELD_NUMBER: _ClassVar[int]
    reason: str
    job_failed: bool
    def __init__(self, reason: _Optional[str] = ..., job_failed: bool = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...

class Probe(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Goodbye(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class Payload(_message.Message):
    __slots__ = ("size", "digest", "data")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    size: int
    digest: str
    data: bytes
    def __init__(self, size: _Optional[int] = ..., digest: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("offset", "checksum", "data")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    offset: int
    checksum: int
    data: bytes
    def __init__(self, offset: _Optional[int] = ..., checksum: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Fetch(_message.Message):
    __slots__ = ("digest", "offset")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    digest: str
    offset: int
    def __init__(self, digest: _Optional[str] = ..., offset: _Optional[int] = ...) -> None: ...

class Expired(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Change(_message.Message):
    __slots__ = ("base_digest", "payload")
    BASE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    base_digest: str
    payload: Payload
    def __init__(self, base_digest: _Optional[str] = ..., payload: _Optional[_Union[Payload, _Mapping]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("activity", "size", "done", "bytes_per_second")
    class Activity(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ACTIVITY_UNSPECIFIED: _ClassVar[Progress.Activity]
        DOWNLOADING: _ClassVar[Progress.Activity]
        TRAINING: _ClassVar[Progress.Activity]
        EVALUATING: _ClassVar[Progress.Activity]
        UPLOADING: _ClassVar[Progress.Activity]
    ACTIVITY_UNSPECIFIED: Progress.Activity
    DOWNLOADING: Progress.Activity
    TRAINING: Progress.Activity
    EVALUATING: Progress.Activity
    UPLOADING: Progress.Activity
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    activity: Progress.Activity
    size: int
    done: int
    bytes_per_second: int
    def __init__(self, activity: _Optional[_Union[Progress.Activity, str]] = ..., size: _Optional[int] = ..., done: _Optional[int] = ..., bytes_per_second: _Optional[int] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ("kind", "round", "changing", "frozen", "seed", "final", "job_id", "hyperparameters", "compression", "compression_step", "changes", "last_round", "masking", "start_digest", "state_round", "spent_epsilon")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[Task.Kind]
        INITIALIZE: _ClassVar[Task.Kind]
        EVALUATE: _ClassVar[Task.Kind]
        TRAIN: _ClassVar[Task.Kind]
        FINISH: _ClassVar[Task.Kind]
    KIND_UNSPECIFIED: Task.Kind
    INITIALIZE: Task.Kind
    EVALUATE: Task.Kind
    TRAIN: Task.Kind
    FINISH: Task.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    CHANGING_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    FINAL_FIELD_NUMBER: _ClassVar[int]
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_STEP_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    LAST_ROUND_FIELD_NUMBER: _ClassVar[int]
    MASKING_FIELD_NUMBER: _ClassVar[int]
    START_DIGEST_FIELD_NUMBER: _ClassVar[int]
    STATE_ROUND_FIELD_NUMBER: _ClassVar[int]
    SPENT_EPSILON_FIELD_NUMBER: _ClassVar[int]
    kind: Task.Kind
    round: int
    changing: Payload
    frozen: Payload
    seed: int
    final: bool
    job_id: str
    hyperparameters: bytes
    compression: str
    compression_step: float
    changes: _containers.RepeatedCompositeFieldContainer[Change]
    last_round: int
    masking: Masking
    start_digest: str
    state_round: int
    spent_epsilon: float
    def __init__(self, kind: _Optional[_Union[Task.Kind, str]] = ..., round: _Optional[int] = ..., changing: _Optional[_Union[Payload, _Mapping]] = ..., frozen: _Optional[_Union[Payload, _Mapping]] = ..., seed: _Optional[int] = ..., final: bool = ..., job_id: _Optional[str] = ..., hyperparameters: _Optional[bytes] = ..., compression: _Optional[str] = ..., compression_step: _Optional[float] = ..., changes: _Optional[_Iterable[_Union[Change, _Mapping]]] = ..., last_round: _Optional[int] = ..., masking: _Optional[_Union[Masking, _Mapping]] = ..., start_digest: _Optional[str] = ..., state_round: _Optional[int] = ..., spent_epsilon: _Optional[float] = ...) -> None: ...

class Masking(_message.Message):
    __slots__ = ("stage", "range", "clip_norm", "step", "members")
    class Stage(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STAGE_UNSPECIFIED: _ClassVar[Masking.Stage]
        SIGN: _ClassVar[Masking.Stage]
        MASK: _ClassVar[Masking.Stage]
        CONFIRM: _ClassVar[Masking.Stage]
        UNMASK: _ClassVar[Masking.Stage]
    STAGE_UNSPECIFIED: Masking.Stage
    SIGN: Masking.Stage
    MASK: Masking.Stage
    CONFIRM: Masking.Stage
    UNMASK: Masking.Stage
    STAGE_FIELD_NUMBER: _ClassVar[int]
    RANGE_FIELD_NUMBER: _ClassVar[int]
    CLIP_NORM_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    stage: Masking.Stage
    range: float
    clip_norm: float
    step: int
    members: _containers.RepeatedCompositeFieldContainer[Statement]
    def __init__(self, stage: _Optional[_Union[Masking.Stage, str]] = ..., range: _Optional[float] = ..., clip_norm: _Optional[float] = ..., step: _Optional[int] = ..., members: _Optional[_Iterable[_Union[Statement, _Mapping]]] = ...) -> None: ...

class Statement(_message.Message):
    __slots__ = ("name", "samples", "public_key", "context", "metric_forms", "signature", "certificates")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    PUBLIC_KEY_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    METRIC_FORMS_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATES_FIELD_NUMBER: _ClassVar[int]
    name: str
    samples: int
    public_key: bytes
    context: bytes
    metric_forms: bytes
    signature: bytes
    certificates: bytes
    def __init__(self, name: _Optional[str] = ..., samples: _Optional[int] = ..., public_key: _Optional[bytes] = ..., context: _Optional[bytes] = ..., metric_forms: _Optional[bytes] = ..., signature: _Optional[bytes] = ..., certificates: _Optional[bytes] = ...) -> None: ...

class MaskingAnswer(_message.Message):
    __slots__ = ("statement", "sealed_to", "self_key", "metric_sums")
    STATEMENT_FIELD_NUMBER: _ClassVar[int]
    SEALED_TO_FIELD_NUMBER: _ClassVar[int]
    SELF_KEY_FIELD_NUMBER: _ClassVar[int]
    METRIC_SUMS_FIELD_NUMBER: _ClassVar[int]
    statement: Statement
    sealed_to: _containers.RepeatedScalarFieldContainer[str]
    self_key: bytes
    metric_sums: bytes
    def __init__(self, statement: _Optional[_Union[Statement, _Mapping]] = ..., sealed_to: _Optional[_Iterable[str]] = ..., self_key: _Optional[bytes] = ..., metric_sums: _Optional[bytes] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("round", "samples", "metrics", "payload", "statistics", "epsilon", "delta", "step", "masking", "state_round", "sites")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MASKING_FIELD_NUMBER: _ClassVar[int]
    STATE_ROUND_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    round: int
    samples: int
    metrics: _containers.ScalarMap[str, float]
    payload: Payload
    statistics: bytes
    epsilon: float
    delta: float
    step: int
    masking: MaskingAnswer
    state_round: int
    sites: RelayedSites
    def __init__(self, round: _Optional[int] = ..., samples: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ..., payload: _Optional[_Union[Payload, _Mapping]] = ..., statistics: _Optional[bytes] = ..., epsilon: _Optional[float] = ..., delta: _Optional[float] = ..., step: _Optional[int] = ..., masking: _Optional[_Union[MaskingAnswer, _Mapping]] = ..., state_round: _Optional[int] = ..., sites: _Optional[_Union[RelayedSites, _Mapping]] = ...) -> None: ...

class Proceed(_message.Message):
    __slots__ = ("offset",)
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    offset: int
    def __init__(self, offset: _Optional[int] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("rejection",)
    REJECTION_FIELD_NUMBER: _ClassVar[int]
    rejection: str
    def __init__(self, rejection: _Optional[str] = ...) -> None: ...

class Evaluation(_message.Message):
    __slots__ = ("round", "samples", "metrics", "statistics", "sites", "step", "masking")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MASKING_FIELD_NUMBER: _ClassVar[int]
    round: int
    samples: int
    metrics: _containers.ScalarMap[str, float]
    statistics: bytes
    sites: RelayedSites
    step: int
    masking: MaskingAnswer
    def __init__(self, round: _Optional[int] = ..., samples: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ..., statistics: _Optional[bytes] = ..., sites: _Optional[_Union[RelayedSites, _Mapping]] = ..., step: _Optional[int] = ..., masking: _Optional[_Union[MaskingAnswer, _Mapping]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "round", "reason", "step")
    KIND_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    kind: Task.Kind
    round: int
    reason: str
    step: int
    def __init__(self, kind: _Optional[_Union[Task.Kind, str]] = ..., round: _Optional[int] = ..., reason: _Optional[str] = ..., step: _Optional[int] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Status(_message.Message):
    __slots__ = ("job", "phase", "round", "rounds", "connected", "waiting_for", "summary", "activities")
    class WaitingForEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ActivitiesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    JOB_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    ACTIVITIES_FIELD_NUMBER: _ClassVar[int]
    job: str
    phase: str
    round: int
    rounds: int
    connected: _containers.RepeatedScalarFieldContainer[str]
    waiting_for: _containers.ScalarMap[str, str]
    summary: str
    activities: _containers.ScalarMap[str, str]
    def __init__(self, job: _Optional[str] = ..., phase: _Optional[str] = ..., round: _Optional[int] = ..., rounds: _Optional[int] = ..., connected: _Optional[_Iterable[str]] = ..., waiting_for: _Optional[_Mapping[str, str]] = ..., summary: _Optional[str] = ..., activities: _Optional[_Mapping[str, str]] = ...) -> None: ...
