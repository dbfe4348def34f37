from task_builder.proto import report_pb2 as _report_pb2
from task_builder.proto import spec_pb2 as _spec_pb2
from task_builder.proto import tasks_pb2 as _tasks_pb2
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BuildTaskRequest(_message.Message):
    __slots__ = ("saved_model", "task_config", "flags")
    class InlineResource(_message.Message):
        __slots__ = ("data", "compression_format")
        class CompressionFormat(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            UNCOMPRESSED: _ClassVar[BuildTaskRequest.InlineResource.CompressionFormat]
            GZIP: _ClassVar[BuildTaskRequest.InlineResource.CompressionFormat]
        UNCOMPRESSED: BuildTaskRequest.InlineResource.CompressionFormat
        GZIP: BuildTaskRequest.InlineResource.CompressionFormat
        DATA_FIELD_NUMBER: _ClassVar[int]
        COMPRESSION_FORMAT_FIELD_NUMBER: _ClassVar[int]
        data: bytes
        compression_format: BuildTaskRequest.InlineResource.CompressionFormat
        def __init__(self, data: _Optional[bytes] = ..., compression_format: _Optional[_Union[BuildTaskRequest.InlineResource.CompressionFormat, str]] = ...) -> None: ...
    class Resource(_message.Message):
        __slots__ = ("uri", "inline_resource")
        URI_FIELD_NUMBER: _ClassVar[int]
        INLINE_RESOURCE_FIELD_NUMBER: _ClassVar[int]
        uri: str
        inline_resource: BuildTaskRequest.InlineResource
        def __init__(self, uri: _Optional[str] = ..., inline_resource: _Optional[_Union[BuildTaskRequest.InlineResource, _Mapping]] = ...) -> None: ...
    class Flags(_message.Message):
        __slots__ = ("skip_flex_ops_check", "skip_dp_check", "skip_dp_aggregator")
        SKIP_FLEX_OPS_CHECK_FIELD_NUMBER: _ClassVar[int]
        SKIP_DP_CHECK_FIELD_NUMBER: _ClassVar[int]
        SKIP_DP_AGGREGATOR_FIELD_NUMBER: _ClassVar[int]
        skip_flex_ops_check: bool
        skip_dp_check: bool
        skip_dp_aggregator: bool
        def __init__(self, skip_flex_ops_check: bool = ..., skip_dp_check: bool = ..., skip_dp_aggregator: bool = ...) -> None: ...
    SAVED_MODEL_FIELD_NUMBER: _ClassVar[int]
    TASK_CONFIG_FIELD_NUMBER: _ClassVar[int]
    FLAGS_FIELD_NUMBER: _ClassVar[int]
    saved_model: BuildTaskRequest.Resource
    task_config: _spec_pb2.TaskConfig
    flags: BuildTaskRequest.Flags
    def __init__(self, saved_model: _Optional[_Union[BuildTaskRequest.Resource, _Mapping]] = ..., task_config: _Optional[_Union[_spec_pb2.TaskConfig, _Mapping]] = ..., flags: _Optional[_Union[BuildTaskRequest.Flags, _Mapping]] = ...) -> None: ...

class TaskGroup(_message.Message):
    __slots__ = ("training_task", "eval_task")
    TRAINING_TASK_FIELD_NUMBER: _ClassVar[int]
    EVAL_TASK_FIELD_NUMBER: _ClassVar[int]
    training_task: _tasks_pb2.Task
    eval_task: _tasks_pb2.Task
    def __init__(self, training_task: _Optional[_Union[_tasks_pb2.Task, _Mapping]] = ..., eval_task: _Optional[_Union[_tasks_pb2.Task, _Mapping]] = ...) -> None: ...

class ErrorInfo(_message.Message):
    __slots__ = ("error_type", "error_message")
    class Type(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[ErrorInfo.Type]
        INVALID_REQUEST: _ClassVar[ErrorInfo.Type]
        TASK_MANAGEMENT_ERROR: _ClassVar[ErrorInfo.Type]
        ARTIFACT_BUILDING_ERROR: _ClassVar[ErrorInfo.Type]
    UNKNOWN: ErrorInfo.Type
    INVALID_REQUEST: ErrorInfo.Type
    TASK_MANAGEMENT_ERROR: ErrorInfo.Type
    ARTIFACT_BUILDING_ERROR: ErrorInfo.Type
    ERROR_TYPE_FIELD_NUMBER: _ClassVar[int]
    ERROR_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    error_type: ErrorInfo.Type
    error_message: str
    def __init__(self, error_type: _Optional[_Union[ErrorInfo.Type, str]] = ..., error_message: _Optional[str] = ...) -> None: ...

class BuildTaskResponse(_message.Message):
    __slots__ = ("task_group", "error_info", "task_report")
    TASK_GROUP_FIELD_NUMBER: _ClassVar[int]
    ERROR_INFO_FIELD_NUMBER: _ClassVar[int]
    TASK_REPORT_FIELD_NUMBER: _ClassVar[int]
    task_group: TaskGroup
    error_info: ErrorInfo
    task_report: _report_pb2.TaskReport
    def __init__(self, task_group: _Optional[_Union[TaskGroup, _Mapping]] = ..., error_info: _Optional[_Union[ErrorInfo, _Mapping]] = ..., task_report: _Optional[_Union[_report_pb2.TaskReport, _Mapping]] = ...) -> None: ...
