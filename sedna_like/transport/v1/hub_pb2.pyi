from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SiteReport(_message.Message):
    __slots__ = ("protocol_version", "name", "version", "data", "jobs")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    name: str
    version: str
    data: _containers.RepeatedCompositeFieldContainer[DataOffer]
    jobs: _containers.RepeatedCompositeFieldContainer[SiteJob]
    def __init__(self, protocol_version: _Optional[int] = ..., name: _Optional[str] = ..., version: _Optional[str] = ..., data: _Optional[_Iterable[_Union[DataOffer, _Mapping]]] = ..., jobs: _Optional[_Iterable[_Union[SiteJob, _Mapping]]] = ...) -> None: ...

class DataOffer(_message.Message):
    __slots__ = ("name", "columns", "has_budget", "only_evaluates")
    NAME_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    HAS_BUDGET_FIELD_NUMBER: _ClassVar[int]
    ONLY_EVALUATES_FIELD_NUMBER: _ClassVar[int]
    name: str
    columns: _containers.RepeatedScalarFieldContainer[str]
    has_budget: bool
    only_evaluates: bool
    def __init__(self, name: _Optional[str] = ..., columns: _Optional[_Iterable[str]] = ..., has_budget: bool = ..., only_evaluates: bool = ...) -> None: ...

class SiteJob(_message.Message):
    __slots__ = ("name", "digest", "state", "reason")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STATE_UNSPECIFIED: _ClassVar[SiteJob.State]
        PENDING: _ClassVar[SiteJob.State]
        REFUSED: _ClassVar[SiteJob.State]
        APPROVED: _ClassVar[SiteJob.State]
        RUNNING: _ClassVar[SiteJob.State]
        FINISHED: _ClassVar[SiteJob.State]
        FAILED: _ClassVar[SiteJob.State]
        WITHDRAWN: _ClassVar[SiteJob.State]
    STATE_UNSPECIFIED: SiteJob.State
    PENDING: SiteJob.State
    REFUSED: SiteJob.State
    APPROVED: SiteJob.State
    RUNNING: SiteJob.State
    FINISHED: SiteJob.State
    FAILED: SiteJob.State
    WITHDRAWN: SiteJob.State
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    name: str
    digest: str
    state: SiteJob.State
    reason: str
    def __init__(self, name: _Optional[str] = ..., digest: _Optional[str] = ..., state: _Optional[_Union[SiteJob.State, str]] = ..., reason: _Optional[str] = ...) -> None: ...

class JobList(_message.Message):
    __slots__ = ("jobs",)
    JOBS_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[ListedJob]
    def __init__(self, jobs: _Optional[_Iterable[_Union[ListedJob, _Mapping]]] = ...) -> None: ...

class ListedJob(_message.Message):
    __slots__ = ("name", "digest", "state", "reason")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STATE_UNSPECIFIED: _ClassVar[ListedJob.State]
        WAITING: _ClassVar[ListedJob.State]
        DUE: _ClassVar[ListedJob.State]
        FINISHED: _ClassVar[ListedJob.State]
        STOPPED: _ClassVar[ListedJob.State]
        FAILED: _ClassVar[ListedJob.State]
    STATE_UNSPECIFIED: ListedJob.State
    WAITING: ListedJob.State
    DUE: ListedJob.State
    FINISHED: ListedJob.State
    STOPPED: ListedJob.State
    FAILED: ListedJob.State
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    name: str
    digest: str
    state: ListedJob.State
    reason: str
    def __init__(self, name: _Optional[str] = ..., digest: _Optional[str] = ..., state: _Optional[_Union[ListedJob.State, str]] = ..., reason: _Optional[str] = ...) -> None: ...

class JobRequest(_message.Message):
    __slots__ = ("protocol_version", "job")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    job: str
    def __init__(self, protocol_version: _Optional[int] = ..., job: _Optional[str] = ...) -> None: ...

class JobContent(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: bytes
    def __init__(self, job: _Optional[bytes] = ...) -> None: ...

class Submission(_message.Message):
    __slots__ = ("protocol_version", "job", "model_part")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    MODEL_PART_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    job: bytes
    model_part: bytes
    def __init__(self, protocol_version: _Optional[int] = ..., job: _Optional[bytes] = ..., model_part: _Optional[bytes] = ...) -> None: ...

class HubView(_message.Message):
    __slots__ = ("view",)
    VIEW_FIELD_NUMBER: _ClassVar[int]
    view: bytes
    def __init__(self, view: _Optional[bytes] = ...) -> None: ...
