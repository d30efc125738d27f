from sedna_like.transport.v1 import federation_pb2 as _federation_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Rows(_message.Message):
    __slots__ = ("shape", "dtype", "data")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    data: bytes
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class PredictRequest(_message.Message):
    __slots__ = ("rows", "columns", "classes", "pixel_range", "device")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    PIXEL_RANGE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    rows: Rows
    columns: int
    classes: int
    pixel_range: int
    device: Device
    def __init__(self, rows: _Optional[_Union[Rows, _Mapping]] = ..., columns: _Optional[int] = ..., classes: _Optional[int] = ..., pixel_range: _Optional[int] = ..., device: _Optional[_Union[Device, _Mapping]] = ...) -> None: ...

class Device(_message.Message):
    __slots__ = ("name", "model", "version", "refusal", "seconds_ago")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    SECONDS_AGO_FIELD_NUMBER: _ClassVar[int]
    name: str
    model: str
    version: int
    refusal: str
    seconds_ago: float
    def __init__(self, name: _Optional[str] = ..., model: _Optional[str] = ..., version: _Optional[int] = ..., refusal: _Optional[str] = ..., seconds_ago: _Optional[float] = ...) -> None: ...

class PredictReply(_message.Message):
    __slots__ = ("output", "version")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    output: Rows
    version: int
    def __init__(self, output: _Optional[_Union[Rows, _Mapping]] = ..., version: _Optional[int] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeReply(_message.Message):
    __slots__ = ("schema", "output_kind")
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_KIND_FIELD_NUMBER: _ClassVar[int]
    schema: bytes
    output_kind: str
    def __init__(self, schema: _Optional[bytes] = ..., output_kind: _Optional[str] = ...) -> None: ...

class ResolveRequest(_message.Message):
    __slots__ = ("reference", "device", "known_record")
    REFERENCE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    KNOWN_RECORD_FIELD_NUMBER: _ClassVar[int]
    reference: str
    device: Device
    known_record: str
    def __init__(self, reference: _Optional[str] = ..., device: _Optional[_Union[Device, _Mapping]] = ..., known_record: _Optional[str] = ...) -> None: ...

class ResolveReply(_message.Message):
    __slots__ = ("record", "rolled_back")
    RECORD_FIELD_NUMBER: _ClassVar[int]
    ROLLED_BACK_FIELD_NUMBER: _ClassVar[int]
    record: bytes
    rolled_back: bool
    def __init__(self, record: _Optional[bytes] = ..., rolled_back: bool = ...) -> None: ...

class ListDevicesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListDevicesReply(_message.Message):
    __slots__ = ("devices",)
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    def __init__(self, devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ...) -> None: ...

class FetchModelRequest(_message.Message):
    __slots__ = ("reference", "offset")
    REFERENCE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    reference: str
    offset: int
    def __init__(self, reference: _Optional[str] = ..., offset: _Optional[int] = ...) -> None: ...

class FetchModelReply(_message.Message):
    __slots__ = ("chunk",)
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    chunk: _federation_pb2.Chunk
    def __init__(self, chunk: _Optional[_Union[_federation_pb2.Chunk, _Mapping]] = ...) -> None: ...
