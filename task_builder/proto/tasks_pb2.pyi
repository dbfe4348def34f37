from task_builder.proto import spec_pb2 as _spec_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Task(_message.Message):
    __slots__ = ("population_name", "task_id", "total_iteration", "min_aggregation_size", "max_aggregation_size", "status", "correlation_id", "min_client_version", "max_client_version", "client_only_plan_url", "server_phase_url", "init_checkpoint_url", "metrics_url", "info")
    class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[Task.Status]
        OPEN: _ClassVar[Task.Status]
        COMPLETED: _ClassVar[Task.Status]
        CREATED: _ClassVar[Task.Status]
        CANCELED: _ClassVar[Task.Status]
        FAILED: _ClassVar[Task.Status]
    UNKNOWN: Task.Status
    OPEN: Task.Status
    COMPLETED: Task.Status
    CREATED: Task.Status
    CANCELED: Task.Status
    FAILED: Task.Status
    POPULATION_NAME_FIELD_NUMBER: _ClassVar[int]
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ITERATION_FIELD_NUMBER: _ClassVar[int]
    MIN_AGGREGATION_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_AGGREGATION_SIZE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    CORRELATION_ID_FIELD_NUMBER: _ClassVar[int]
    MIN_CLIENT_VERSION_FIELD_NUMBER: _ClassVar[int]
    MAX_CLIENT_VERSION_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ONLY_PLAN_URL_FIELD_NUMBER: _ClassVar[int]
    SERVER_PHASE_URL_FIELD_NUMBER: _ClassVar[int]
    INIT_CHECKPOINT_URL_FIELD_NUMBER: _ClassVar[int]
    METRICS_URL_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    population_name: str
    task_id: int
    total_iteration: int
    min_aggregation_size: int
    max_aggregation_size: int
    status: Task.Status
    correlation_id: str
    min_client_version: str
    max_client_version: str
    client_only_plan_url: _containers.RepeatedScalarFieldContainer[str]
    server_phase_url: _containers.RepeatedScalarFieldContainer[str]
    init_checkpoint_url: _containers.RepeatedScalarFieldContainer[str]
    metrics_url: _containers.RepeatedScalarFieldContainer[str]
    info: TaskInfo
    def __init__(self, population_name: _Optional[str] = ..., task_id: _Optional[int] = ..., total_iteration: _Optional[int] = ..., min_aggregation_size: _Optional[int] = ..., max_aggregation_size: _Optional[int] = ..., status: _Optional[_Union[Task.Status, str]] = ..., correlation_id: _Optional[str] = ..., min_client_version: _Optional[str] = ..., max_client_version: _Optional[str] = ..., client_only_plan_url: _Optional[_Iterable[str]] = ..., server_phase_url: _Optional[_Iterable[str]] = ..., init_checkpoint_url: _Optional[_Iterable[str]] = ..., metrics_url: _Optional[_Iterable[str]] = ..., info: _Optional[_Union[TaskInfo, _Mapping]] = ...) -> None: ...

class TaskInfo(_message.Message):
    __slots__ = ("traffic_weight", "training_info", "evaluation_info")
    TRAFFIC_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    TRAINING_INFO_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_INFO_FIELD_NUMBER: _ClassVar[int]
    traffic_weight: int
    training_info: TrainingInfo
    evaluation_info: EvaluationInfo
    def __init__(self, traffic_weight: _Optional[int] = ..., training_info: _Optional[_Union[TrainingInfo, _Mapping]] = ..., evaluation_info: _Optional[_Union[EvaluationInfo, _Mapping]] = ...) -> None: ...

class TrainingInfo(_message.Message):
    __slots__ = ("eligibility_task_info",)
    class Policy(_message.Message):
        __slots__ = ("id", "min_sep_policy", "data_availability_policy")
        ID_FIELD_NUMBER: _ClassVar[int]
        MIN_SEP_POLICY_FIELD_NUMBER: _ClassVar[int]
        DATA_AVAILABILITY_POLICY_FIELD_NUMBER: _ClassVar[int]
        id: str
        min_sep_policy: _spec_pb2.MinimumSeparationPolicy
        data_availability_policy: _spec_pb2.DataAvailabilityPolicy
        def __init__(self, id: _Optional[str] = ..., min_sep_policy: _Optional[_Union[_spec_pb2.MinimumSeparationPolicy, _Mapping]] = ..., data_availability_policy: _Optional[_Union[_spec_pb2.DataAvailabilityPolicy, _Mapping]] = ...) -> None: ...
    class Eligibility(_message.Message):
        __slots__ = ("eligibility_policies",)
        ELIGIBILITY_POLICIES_FIELD_NUMBER: _ClassVar[int]
        eligibility_policies: _containers.RepeatedCompositeFieldContainer[TrainingInfo.Policy]
        def __init__(self, eligibility_policies: _Optional[_Iterable[_Union[TrainingInfo.Policy, _Mapping]]] = ...) -> None: ...
    ELIGIBILITY_TASK_INFO_FIELD_NUMBER: _ClassVar[int]
    eligibility_task_info: TrainingInfo.Eligibility
    def __init__(self, eligibility_task_info: _Optional[_Union[TrainingInfo.Eligibility, _Mapping]] = ...) -> None: ...

class EvaluationInfo(_message.Message):
    __slots__ = ("check_point_selector", "training_population_name", "training_task_id")
    class CheckPointSelector(_message.Message):
        __slots__ = ("iteration_selector", "duration_selector")
        class EveryKRounds(_message.Message):
            __slots__ = ("size",)
            SIZE_FIELD_NUMBER: _ClassVar[int]
            size: int
            def __init__(self, size: _Optional[int] = ...) -> None: ...
        class EveryKHours(_message.Message):
            __slots__ = ("hours",)
            HOURS_FIELD_NUMBER: _ClassVar[int]
            hours: int
            def __init__(self, hours: _Optional[int] = ...) -> None: ...
        ITERATION_SELECTOR_FIELD_NUMBER: _ClassVar[int]
        DURATION_SELECTOR_FIELD_NUMBER: _ClassVar[int]
        iteration_selector: EvaluationInfo.CheckPointSelector.EveryKRounds
        duration_selector: EvaluationInfo.CheckPointSelector.EveryKHours
        def __init__(self, iteration_selector: _Optional[_Union[EvaluationInfo.CheckPointSelector.EveryKRounds, _Mapping]] = ..., duration_selector: _Optional[_Union[EvaluationInfo.CheckPointSelector.EveryKHours, _Mapping]] = ...) -> None: ...
    CHECK_POINT_SELECTOR_FIELD_NUMBER: _ClassVar[int]
    TRAINING_POPULATION_NAME_FIELD_NUMBER: _ClassVar[int]
    TRAINING_TASK_ID_FIELD_NUMBER: _ClassVar[int]
    check_point_selector: EvaluationInfo.CheckPointSelector
    training_population_name: str
    training_task_id: int
    def __init__(self, check_point_selector: _Optional[_Union[EvaluationInfo.CheckPointSelector, _Mapping]] = ..., training_population_name: _Optional[str] = ..., training_task_id: _Optional[int] = ...) -> None: ...

class CreateTaskRequest(_message.Message):
    __slots__ = ("task",)
    TASK_FIELD_NUMBER: _ClassVar[int]
    task: Task
    def __init__(self, task: _Optional[_Union[Task, _Mapping]] = ...) -> None: ...

class CreateTaskResponse(_message.Message):
    __slots__ = ("task",)
    TASK_FIELD_NUMBER: _ClassVar[int]
    task: Task
    def __init__(self, task: _Optional[_Union[Task, _Mapping]] = ...) -> None: ...

class GetTaskByIdResponse(_message.Message):
    __slots__ = ("task",)
    TASK_FIELD_NUMBER: _ClassVar[int]
    task: Task
    def __init__(self, task: _Optional[_Union[Task, _Mapping]] = ...) -> None: ...
