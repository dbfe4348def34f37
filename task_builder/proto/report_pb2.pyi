from task_builder.proto import privacy_report_pb2 as _privacy_report_pb2
from task_builder.proto import spec_pb2 as _spec_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TaskReport(_message.Message):
    __slots__ = ("applied_algorithms", "metric_results", "dp_hyperparameters", "diagnostics", "privacy", "task", "columns", "model", "example_schema", "training_traffic", "evaluation_traffic", "android", "device_programs")
    class AppliedAlgorithms(_message.Message):
        __slots__ = ("learning_algo", "client_optimizer", "server_optimizer", "dp_aggregator")
        LEARNING_ALGO_FIELD_NUMBER: _ClassVar[int]
        CLIENT_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
        SERVER_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
        DP_AGGREGATOR_FIELD_NUMBER: _ClassVar[int]
        learning_algo: _spec_pb2.LearningAlgo.Enum
        client_optimizer: _spec_pb2.Optimizer.Enum
        server_optimizer: _spec_pb2.Optimizer.Enum
        dp_aggregator: _spec_pb2.DpAggregator.Enum
        def __init__(self, learning_algo: _Optional[_Union[_spec_pb2.LearningAlgo.Enum, str]] = ..., client_optimizer: _Optional[_Union[_spec_pb2.Optimizer.Enum, str]] = ..., server_optimizer: _Optional[_Union[_spec_pb2.Optimizer.Enum, str]] = ..., dp_aggregator: _Optional[_Union[_spec_pb2.DpAggregator.Enum, str]] = ...) -> None: ...
    class MetricResults(_message.Message):
        __slots__ = ("accepted_metrics", "rejected_metrics", "rejections", "shortened")
        class Rejection(_message.Message):
            __slots__ = ("name", "reason")
            NAME_FIELD_NUMBER: _ClassVar[int]
            REASON_FIELD_NUMBER: _ClassVar[int]
            name: str
            reason: str
            def __init__(self, name: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...
        class Shortening(_message.Message):
            __slots__ = ("name", "odp_name")
            NAME_FIELD_NUMBER: _ClassVar[int]
            ODP_NAME_FIELD_NUMBER: _ClassVar[int]
            name: str
            odp_name: str
            def __init__(self, name: _Optional[str] = ..., odp_name: _Optional[str] = ...) -> None: ...
        ACCEPTED_METRICS_FIELD_NUMBER: _ClassVar[int]
        REJECTED_METRICS_FIELD_NUMBER: _ClassVar[int]
        REJECTIONS_FIELD_NUMBER: _ClassVar[int]
        SHORTENED_FIELD_NUMBER: _ClassVar[int]
        accepted_metrics: str
        rejected_metrics: str
        rejections: _containers.RepeatedCompositeFieldContainer[TaskReport.MetricResults.Rejection]
        shortened: _containers.RepeatedCompositeFieldContainer[TaskReport.MetricResults.Shortening]
        def __init__(self, accepted_metrics: _Optional[str] = ..., rejected_metrics: _Optional[str] = ..., rejections: _Optional[_Iterable[_Union[TaskReport.MetricResults.Rejection, _Mapping]]] = ..., shortened: _Optional[_Iterable[_Union[TaskReport.MetricResults.Shortening, _Mapping]]] = ...) -> None: ...
    class DpHyperparameters(_message.Message):
        __slots__ = ("dp_delta", "dp_epsilon", "noise_multiplier", "dp_clip_norm", "num_training_rounds")
        DP_DELTA_FIELD_NUMBER: _ClassVar[int]
        DP_EPSILON_FIELD_NUMBER: _ClassVar[int]
        NOISE_MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
        DP_CLIP_NORM_FIELD_NUMBER: _ClassVar[int]
        NUM_TRAINING_ROUNDS_FIELD_NUMBER: _ClassVar[int]
        dp_delta: float
        dp_epsilon: float
        noise_multiplier: float
        dp_clip_norm: float
        num_training_rounds: int
        def __init__(self, dp_delta: _Optional[float] = ..., dp_epsilon: _Optional[float] = ..., noise_multiplier: _Optional[float] = ..., dp_clip_norm: _Optional[float] = ..., num_training_rounds: _Optional[int] = ...) -> None: ...
    class Diagnostic(_message.Message):
        __slots__ = ("severity", "message", "help", "field", "file", "line", "column", "source_line")
        SEVERITY_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        HELP_FIELD_NUMBER: _ClassVar[int]
        FIELD_FIELD_NUMBER: _ClassVar[int]
        FILE_FIELD_NUMBER: _ClassVar[int]
        LINE_FIELD_NUMBER: _ClassVar[int]
        COLUMN_FIELD_NUMBER: _ClassVar[int]
        SOURCE_LINE_FIELD_NUMBER: _ClassVar[int]
        severity: str
        message: str
        help: str
        field: str
        file: str
        line: int
        column: int
        source_line: str
        def __init__(self, severity: _Optional[str] = ..., message: _Optional[str] = ..., help: _Optional[str] = ..., field: _Optional[str] = ..., file: _Optional[str] = ..., line: _Optional[int] = ..., column: _Optional[int] = ..., source_line: _Optional[str] = ...) -> None: ...
    class Summary(_message.Message):
        __slots__ = ("population_name", "mode", "rounds", "report_goal", "max_aggregation_size", "targets", "label_column", "client_column", "person_column")
        POPULATION_NAME_FIELD_NUMBER: _ClassVar[int]
        MODE_FIELD_NUMBER: _ClassVar[int]
        ROUNDS_FIELD_NUMBER: _ClassVar[int]
        REPORT_GOAL_FIELD_NUMBER: _ClassVar[int]
        MAX_AGGREGATION_SIZE_FIELD_NUMBER: _ClassVar[int]
        TARGETS_FIELD_NUMBER: _ClassVar[int]
        LABEL_COLUMN_FIELD_NUMBER: _ClassVar[int]
        CLIENT_COLUMN_FIELD_NUMBER: _ClassVar[int]
        PERSON_COLUMN_FIELD_NUMBER: _ClassVar[int]
        population_name: str
        mode: _spec_pb2.TaskMode.Enum
        rounds: int
        report_goal: int
        max_aggregation_size: int
        targets: _containers.RepeatedScalarFieldContainer[str]
        label_column: str
        client_column: str
        person_column: str
        def __init__(self, population_name: _Optional[str] = ..., mode: _Optional[_Union[_spec_pb2.TaskMode.Enum, str]] = ..., rounds: _Optional[int] = ..., report_goal: _Optional[int] = ..., max_aggregation_size: _Optional[int] = ..., targets: _Optional[_Iterable[str]] = ..., label_column: _Optional[str] = ..., client_column: _Optional[str] = ..., person_column: _Optional[str] = ...) -> None: ...
    class ModelSummary(_message.Message):
        __slots__ = ("kind", "trainable_parameters", "non_trainable_parameters", "loss")
        KIND_FIELD_NUMBER: _ClassVar[int]
        TRAINABLE_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
        NON_TRAINABLE_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
        LOSS_FIELD_NUMBER: _ClassVar[int]
        kind: str
        trainable_parameters: int
        non_trainable_parameters: int
        loss: str
        def __init__(self, kind: _Optional[str] = ..., trainable_parameters: _Optional[int] = ..., non_trainable_parameters: _Optional[int] = ..., loss: _Optional[str] = ...) -> None: ...
    class Feature(_message.Message):
        __slots__ = ("name", "stored_as", "dtype", "shape", "is_label", "is_weight", "is_person")
        NAME_FIELD_NUMBER: _ClassVar[int]
        STORED_AS_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        IS_LABEL_FIELD_NUMBER: _ClassVar[int]
        IS_WEIGHT_FIELD_NUMBER: _ClassVar[int]
        IS_PERSON_FIELD_NUMBER: _ClassVar[int]
        name: str
        stored_as: str
        dtype: str
        shape: _containers.RepeatedScalarFieldContainer[int]
        is_label: bool
        is_weight: bool
        is_person: bool
        def __init__(self, name: _Optional[str] = ..., stored_as: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., is_label: bool = ..., is_weight: bool = ..., is_person: bool = ...) -> None: ...
    class Column(_message.Message):
        __slots__ = ("name", "use", "finds_words")
        NAME_FIELD_NUMBER: _ClassVar[int]
        USE_FIELD_NUMBER: _ClassVar[int]
        FINDS_WORDS_FIELD_NUMBER: _ClassVar[int]
        name: str
        use: str
        finds_words: bool
        def __init__(self, name: _Optional[str] = ..., use: _Optional[str] = ..., finds_words: bool = ...) -> None: ...
    class Transfer(_message.Message):
        __slots__ = ("name", "dtype", "shape", "bytes", "sent_once")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        SENT_ONCE_FIELD_NUMBER: _ClassVar[int]
        name: str
        dtype: str
        shape: _containers.RepeatedScalarFieldContainer[int]
        bytes: int
        sent_once: bool
        def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., bytes: _Optional[int] = ..., sent_once: bool = ...) -> None: ...
    class Aggregation(_message.Message):
        __slots__ = ("name", "dtype", "shape", "bytes", "method", "clipped", "noised", "reaches")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        METHOD_FIELD_NUMBER: _ClassVar[int]
        CLIPPED_FIELD_NUMBER: _ClassVar[int]
        NOISED_FIELD_NUMBER: _ClassVar[int]
        REACHES_FIELD_NUMBER: _ClassVar[int]
        name: str
        dtype: str
        shape: _containers.RepeatedScalarFieldContainer[int]
        bytes: int
        method: str
        clipped: bool
        noised: bool
        reaches: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., bytes: _Optional[int] = ..., method: _Optional[str] = ..., clipped: bool = ..., noised: bool = ..., reaches: _Optional[_Iterable[str]] = ...) -> None: ...
    class Traffic(_message.Message):
        __slots__ = ("broadcasts", "aggregations", "bytes_down", "bytes_up")
        BROADCASTS_FIELD_NUMBER: _ClassVar[int]
        AGGREGATIONS_FIELD_NUMBER: _ClassVar[int]
        BYTES_DOWN_FIELD_NUMBER: _ClassVar[int]
        BYTES_UP_FIELD_NUMBER: _ClassVar[int]
        broadcasts: _containers.RepeatedCompositeFieldContainer[TaskReport.Transfer]
        aggregations: _containers.RepeatedCompositeFieldContainer[TaskReport.Aggregation]
        bytes_down: int
        bytes_up: int
        def __init__(self, broadcasts: _Optional[_Iterable[_Union[TaskReport.Transfer, _Mapping]]] = ..., aggregations: _Optional[_Iterable[_Union[TaskReport.Aggregation, _Mapping]]] = ..., bytes_down: _Optional[int] = ..., bytes_up: _Optional[int] = ...) -> None: ...
    class Android(_message.Message):
        __slots__ = ("min_client_version", "tensorflow_ops", "unsupported_ops")
        MIN_CLIENT_VERSION_FIELD_NUMBER: _ClassVar[int]
        TENSORFLOW_OPS_FIELD_NUMBER: _ClassVar[int]
        UNSUPPORTED_OPS_FIELD_NUMBER: _ClassVar[int]
        min_client_version: str
        tensorflow_ops: _containers.RepeatedScalarFieldContainer[str]
        unsupported_ops: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, min_client_version: _Optional[str] = ..., tensorflow_ops: _Optional[_Iterable[str]] = ..., unsupported_ops: _Optional[_Iterable[str]] = ...) -> None: ...
    class DeviceProgram(_message.Message):
        __slots__ = ("phase", "bytes_once", "bytes_down", "bytes_up")
        PHASE_FIELD_NUMBER: _ClassVar[int]
        BYTES_ONCE_FIELD_NUMBER: _ClassVar[int]
        BYTES_DOWN_FIELD_NUMBER: _ClassVar[int]
        BYTES_UP_FIELD_NUMBER: _ClassVar[int]
        phase: str
        bytes_once: int
        bytes_down: int
        bytes_up: int
        def __init__(self, phase: _Optional[str] = ..., bytes_once: _Optional[int] = ..., bytes_down: _Optional[int] = ..., bytes_up: _Optional[int] = ...) -> None: ...
    APPLIED_ALGORITHMS_FIELD_NUMBER: _ClassVar[int]
    METRIC_RESULTS_FIELD_NUMBER: _ClassVar[int]
    DP_HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
    DIAGNOSTICS_FIELD_NUMBER: _ClassVar[int]
    PRIVACY_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    EXAMPLE_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    TRAINING_TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    ANDROID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_PROGRAMS_FIELD_NUMBER: _ClassVar[int]
    applied_algorithms: TaskReport.AppliedAlgorithms
    metric_results: TaskReport.MetricResults
    dp_hyperparameters: TaskReport.DpHyperparameters
    diagnostics: _containers.RepeatedCompositeFieldContainer[TaskReport.Diagnostic]
    privacy: _privacy_report_pb2.PrivacyReport
    task: TaskReport.Summary
    columns: _containers.RepeatedCompositeFieldContainer[TaskReport.Column]
    model: TaskReport.ModelSummary
    example_schema: _containers.RepeatedCompositeFieldContainer[TaskReport.Feature]
    training_traffic: TaskReport.Traffic
    evaluation_traffic: TaskReport.Traffic
    android: TaskReport.Android
    device_programs: _containers.RepeatedCompositeFieldContainer[TaskReport.DeviceProgram]
    def __init__(self, applied_algorithms: _Optional[_Union[TaskReport.AppliedAlgorithms, _Mapping]] = ..., metric_results: _Optional[_Union[TaskReport.MetricResults, _Mapping]] = ..., dp_hyperparameters: _Optional[_Union[TaskReport.DpHyperparameters, _Mapping]] = ..., diagnostics: _Optional[_Iterable[_Union[TaskReport.Diagnostic, _Mapping]]] = ..., privacy: _Optional[_Union[_privacy_report_pb2.PrivacyReport, _Mapping]] = ..., task: _Optional[_Union[TaskReport.Summary, _Mapping]] = ..., columns: _Optional[_Iterable[_Union[TaskReport.Column, _Mapping]]] = ..., model: _Optional[_Union[TaskReport.ModelSummary, _Mapping]] = ..., example_schema: _Optional[_Iterable[_Union[TaskReport.Feature, _Mapping]]] = ..., training_traffic: _Optional[_Union[TaskReport.Traffic, _Mapping]] = ..., evaluation_traffic: _Optional[_Union[TaskReport.Traffic, _Mapping]] = ..., android: _Optional[_Union[TaskReport.Android, _Mapping]] = ..., device_programs: _Optional[_Iterable[_Union[TaskReport.DeviceProgram, _Mapping]]] = ...) -> None: ...
