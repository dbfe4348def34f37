from google.protobuf import any_pb2 as _any_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Plan(_message.Message):
    __slots__ = ("server_savepoint", "phase", "server_graph_bytes", "server_graph_prepare_bytes", "server_graph_result_bytes", "version", "client_tflite_graph_bytes")
    SERVER_SAVEPOINT_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    SERVER_GRAPH_BYTES_FIELD_NUMBER: _ClassVar[int]
    SERVER_GRAPH_PREPARE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SERVER_GRAPH_RESULT_BYTES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CLIENT_TFLITE_GRAPH_BYTES_FIELD_NUMBER: _ClassVar[int]
    server_savepoint: CheckpointOp
    phase: _containers.RepeatedCompositeFieldContainer[Phase]
    server_graph_bytes: _any_pb2.Any
    server_graph_prepare_bytes: _any_pb2.Any
    server_graph_result_bytes: _any_pb2.Any
    version: int
    client_tflite_graph_bytes: bytes
    def __init__(self, server_savepoint: _Optional[_Union[CheckpointOp, _Mapping]] = ..., phase: _Optional[_Iterable[_Union[Phase, _Mapping]]] = ..., server_graph_bytes: _Optional[_Union[_any_pb2.Any, _Mapping]] = ..., server_graph_prepare_bytes: _Optional[_Union[_any_pb2.Any, _Mapping]] = ..., server_graph_result_bytes: _Optional[_Union[_any_pb2.Any, _Mapping]] = ..., version: _Optional[int] = ..., client_tflite_graph_bytes: _Optional[bytes] = ...) -> None: ...

class Phase(_message.Message):
    __slots__ = ("client_phase", "server_phase", "server_phase_v2")
    CLIENT_PHASE_FIELD_NUMBER: _ClassVar[int]
    SERVER_PHASE_FIELD_NUMBER: _ClassVar[int]
    SERVER_PHASE_V2_FIELD_NUMBER: _ClassVar[int]
    client_phase: ClientPhase
    server_phase: ServerPhase
    server_phase_v2: ServerPhaseV2
    def __init__(self, client_phase: _Optional[_Union[ClientPhase, _Mapping]] = ..., server_phase: _Optional[_Union[ServerPhase, _Mapping]] = ..., server_phase_v2: _Optional[_Union[ServerPhaseV2, _Mapping]] = ...) -> None: ...

class ClientOnlyPlan(_message.Message):
    __slots__ = ("phase", "tflite_graph")
    PHASE_FIELD_NUMBER: _ClassVar[int]
    TFLITE_GRAPH_FIELD_NUMBER: _ClassVar[int]
    phase: ClientPhase
    tflite_graph: bytes
    def __init__(self, phase: _Optional[_Union[ClientPhase, _Mapping]] = ..., tflite_graph: _Optional[bytes] = ...) -> None: ...

class ClientPhase(_message.Message):
    __slots__ = ("tensorflow_spec", "federated_compute")
    class Router(_message.Message):
        __slots__ = ("input_filepath_tensor_name", "output_filepath_tensor_name")
        INPUT_FILEPATH_TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_FILEPATH_TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
        input_filepath_tensor_name: str
        output_filepath_tensor_name: str
        def __init__(self, input_filepath_tensor_name: _Optional[str] = ..., output_filepath_tensor_name: _Optional[str] = ...) -> None: ...
    TENSORFLOW_SPEC_FIELD_NUMBER: _ClassVar[int]
    FEDERATED_COMPUTE_FIELD_NUMBER: _ClassVar[int]
    tensorflow_spec: TensorflowSpec
    federated_compute: ClientPhase.Router
    def __init__(self, tensorflow_spec: _Optional[_Union[TensorflowSpec, _Mapping]] = ..., federated_compute: _Optional[_Union[ClientPhase.Router, _Mapping]] = ...) -> None: ...

class TensorflowSpec(_message.Message):
    __slots__ = ("dataset_token_tensor_name", "input_tensor_specs", "output_tensor_specs", "target_node_names", "example_selector")
    DATASET_TOKEN_TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
    INPUT_TENSOR_SPECS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TENSOR_SPECS_FIELD_NUMBER: _ClassVar[int]
    TARGET_NODE_NAMES_FIELD_NUMBER: _ClassVar[int]
    EXAMPLE_SELECTOR_FIELD_NUMBER: _ClassVar[int]
    dataset_token_tensor_name: str
    input_tensor_specs: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    output_tensor_specs: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    target_node_names: _containers.RepeatedScalarFieldContainer[str]
    example_selector: ExampleSelector
    def __init__(self, dataset_token_tensor_name: _Optional[str] = ..., input_tensor_specs: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., output_tensor_specs: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., target_node_names: _Optional[_Iterable[str]] = ..., example_selector: _Optional[_Union[ExampleSelector, _Mapping]] = ...) -> None: ...

class ExampleSelector(_message.Message):
    __slots__ = ("collection_uri",)
    COLLECTION_URI_FIELD_NUMBER: _ClassVar[int]
    collection_uri: str
    def __init__(self, collection_uri: _Optional[str] = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("name", "shape", "dtype")
    class Shape(_message.Message):
        __slots__ = ("dim",)
        class Dimension(_message.Message):
            __slots__ = ("size",)
            SIZE_FIELD_NUMBER: _ClassVar[int]
            size: int
            def __init__(self, size: _Optional[int] = ...) -> None: ...
        DIM_FIELD_NUMBER: _ClassVar[int]
        dim: _containers.RepeatedCompositeFieldContainer[TensorSpec.Shape.Dimension]
        def __init__(self, dim: _Optional[_Iterable[_Union[TensorSpec.Shape.Dimension, _Mapping]]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: TensorSpec.Shape
    dtype: int
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Union[TensorSpec.Shape, _Mapping]] = ..., dtype: _Optional[int] = ...) -> None: ...

class Saver(_message.Message):
    __slots__ = ("filename_tensor_name", "save_tensor_name", "restore_op_name", "version")
    FILENAME_TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
    SAVE_TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
    RESTORE_OP_NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    filename_tensor_name: str
    save_tensor_name: str
    restore_op_name: str
    version: int
    def __init__(self, filename_tensor_name: _Optional[str] = ..., save_tensor_name: _Optional[str] = ..., restore_op_name: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class CheckpointOp(_message.Message):
    __slots__ = ("saver_def", "before_restore_op", "after_restore_op", "before_save_op", "after_save_op")
    SAVER_DEF_FIELD_NUMBER: _ClassVar[int]
    BEFORE_RESTORE_OP_FIELD_NUMBER: _ClassVar[int]
    AFTER_RESTORE_OP_FIELD_NUMBER: _ClassVar[int]
    BEFORE_SAVE_OP_FIELD_NUMBER: _ClassVar[int]
    AFTER_SAVE_OP_FIELD_NUMBER: _ClassVar[int]
    saver_def: Saver
    before_restore_op: str
    after_restore_op: str
    before_save_op: str
    after_save_op: str
    def __init__(self, saver_def: _Optional[_Union[Saver, _Mapping]] = ..., before_restore_op: _Optional[str] = ..., after_restore_op: _Optional[str] = ..., before_save_op: _Optional[str] = ..., after_save_op: _Optional[str] = ...) -> None: ...

class ServerPhase(_message.Message):
    __slots__ = ("phase_init_op", "write_client_init", "read_update", "aggregate_into_accumulators_op", "write_intermediate_update", "read_intermediate_update", "intermediate_aggregate_into_accumulators_op", "apply_aggregrated_updates_op", "metrics")
    class Metric(_message.Message):
        __slots__ = ("variable_name", "stat_name")
        VARIABLE_NAME_FIELD_NUMBER: _ClassVar[int]
        STAT_NAME_FIELD_NUMBER: _ClassVar[int]
        variable_name: str
        stat_name: str
        def __init__(self, variable_name: _Optional[str] = ..., stat_name: _Optional[str] = ...) -> None: ...
    PHASE_INIT_OP_FIELD_NUMBER: _ClassVar[int]
    WRITE_CLIENT_INIT_FIELD_NUMBER: _ClassVar[int]
    READ_UPDATE_FIELD_NUMBER: _ClassVar[int]
    AGGREGATE_INTO_ACCUMULATORS_OP_FIELD_NUMBER: _ClassVar[int]
    WRITE_INTERMEDIATE_UPDATE_FIELD_NUMBER: _ClassVar[int]
    READ_INTERMEDIATE_UPDATE_FIELD_NUMBER: _ClassVar[int]
    INTERMEDIATE_AGGREGATE_INTO_ACCUMULATORS_OP_FIELD_NUMBER: _ClassVar[int]
    APPLY_AGGREGRATED_UPDATES_OP_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    phase_init_op: str
    write_client_init: CheckpointOp
    read_update: CheckpointOp
    aggregate_into_accumulators_op: str
    write_intermediate_update: CheckpointOp
    read_intermediate_update: CheckpointOp
    intermediate_aggregate_into_accumulators_op: str
    apply_aggregrated_updates_op: str
    metrics: _containers.RepeatedCompositeFieldContainer[ServerPhase.Metric]
    def __init__(self, phase_init_op: _Optional[str] = ..., write_client_init: _Optional[_Union[CheckpointOp, _Mapping]] = ..., read_update: _Optional[_Union[CheckpointOp, _Mapping]] = ..., aggregate_into_accumulators_op: _Optional[str] = ..., write_intermediate_update: _Optional[_Union[CheckpointOp, _Mapping]] = ..., read_intermediate_update: _Optional[_Union[CheckpointOp, _Mapping]] = ..., intermediate_aggregate_into_accumulators_op: _Optional[str] = ..., apply_aggregrated_updates_op: _Optional[str] = ..., metrics: _Optional[_Iterable[_Union[ServerPhase.Metric, _Mapping]]] = ...) -> None: ...

class ServerPhaseV2(_message.Message):
    __slots__ = ("aggregations", "tensorflow_spec_prepare", "prepare_router", "tensorflow_spec_result", "result_router")
    class Aggregation(_message.Message):
        __slots__ = ("intrinsic_uri", "intrinsic_args", "output_tensors")
        class Argument(_message.Message):
            __slots__ = ("input_tensor",)
            INPUT_TENSOR_FIELD_NUMBER: _ClassVar[int]
            input_tensor: TensorSpec
            def __init__(self, input_tensor: _Optional[_Union[TensorSpec, _Mapping]] = ...) -> None: ...
        INTRINSIC_URI_FIELD_NUMBER: _ClassVar[int]
        INTRINSIC_ARGS_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_TENSORS_FIELD_NUMBER: _ClassVar[int]
        intrinsic_uri: str
        intrinsic_args: _containers.RepeatedCompositeFieldContainer[ServerPhaseV2.Aggregation.Argument]
        output_tensors: _containers.RepeatedCompositeFieldContainer[TensorSpec]
        def __init__(self, intrinsic_uri: _Optional[str] = ..., intrinsic_args: _Optional[_Iterable[_Union[ServerPhaseV2.Aggregation.Argument, _Mapping]]] = ..., output_tensors: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ...) -> None: ...
    class PrepareRouter(_message.Message):
        __slots__ = ("server_state_input", "client_checkpoint_output", "intermediate_state_output")
        SERVER_STATE_INPUT_FIELD_NUMBER: _ClassVar[int]
        CLIENT_CHECKPOINT_OUTPUT_FIELD_NUMBER: _ClassVar[int]
        INTERMEDIATE_STATE_OUTPUT_FIELD_NUMBER: _ClassVar[int]
        server_state_input: str
        client_checkpoint_output: str
        intermediate_state_output: str
        def __init__(self, server_state_input: _Optional[str] = ..., client_checkpoint_output: _Optional[str] = ..., intermediate_state_output: _Optional[str] = ...) -> None: ...
    class ResultRouter(_message.Message):
        __slots__ = ("intermediate_state_input", "aggregate_input", "server_state_output")
        INTERMEDIATE_STATE_INPUT_FIELD_NUMBER: _ClassVar[int]
        AGGREGATE_INPUT_FIELD_NUMBER: _ClassVar[int]
        SERVER_STATE_OUTPUT_FIELD_NUMBER: _ClassVar[int]
        intermediate_state_input: str
        aggregate_input: str
        server_state_output: str
        def __init__(self, intermediate_state_input: _Optional[str] = ..., aggregate_input: _Optional[str] = ..., server_state_output: _Optional[str] = ...) -> None: ...
    AGGREGATIONS_FIELD_NUMBER: _ClassVar[int]
    TENSORFLOW_SPEC_PREPARE_FIELD_NUMBER: _ClassVar[int]
    PREPARE_ROUTER_FIELD_NUMBER: _ClassVar[int]
    TENSORFLOW_SPEC_RESULT_FIELD_NUMBER: _ClassVar[int]
    RESULT_ROUTER_FIELD_NUMBER: _ClassVar[int]
    aggregations: _containers.RepeatedCompositeFieldContainer[ServerPhaseV2.Aggregation]
    tensorflow_spec_prepare: TensorflowSpec
    prepare_router: ServerPhaseV2.PrepareRouter
    tensorflow_spec_result: TensorflowSpec
    result_router: ServerPhaseV2.ResultRouter
    def __init__(self, aggregations: _Optional[_Iterable[_Union[ServerPhaseV2.Aggregation, _Mapping]]] = ..., tensorflow_spec_prepare: _Optional[_Union[TensorflowSpec, _Mapping]] = ..., prepare_router: _Optional[_Union[ServerPhaseV2.PrepareRouter, _Mapping]] = ..., tensorflow_spec_result: _Optional[_Union[TensorflowSpec, _Mapping]] = ..., result_router: _Optional[_Union[ServerPhaseV2.ResultRouter, _Mapping]] = ...) -> None: ...
