from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TaskConfig(_message.Message):
    __slots__ = ("mode", "population_name", "label_name", "policies", "federated_learning", "differential_privacy", "use_daf", "model", "data", "targets")
    MODE_FIELD_NUMBER: _ClassVar[int]
    POPULATION_NAME_FIELD_NUMBER: _ClassVar[int]
    LABEL_NAME_FIELD_NUMBER: _ClassVar[int]
    POLICIES_FIELD_NUMBER: _ClassVar[int]
    FEDERATED_LEARNING_FIELD_NUMBER: _ClassVar[int]
    DIFFERENTIAL_PRIVACY_FIELD_NUMBER: _ClassVar[int]
    USE_DAF_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    mode: TaskMode.Enum
    population_name: str
    label_name: str
    policies: Policies
    federated_learning: FederatedLearning
    differential_privacy: DifferentialPrivacy
    use_daf: bool
    model: Model
    data: Data
    targets: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, mode: _Optional[_Union[TaskMode.Enum, str]] = ..., population_name: _Optional[str] = ..., label_name: _Optional[str] = ..., policies: _Optional[_Union[Policies, _Mapping]] = ..., federated_learning: _Optional[_Union[FederatedLearning, _Mapping]] = ..., differential_privacy: _Optional[_Union[DifferentialPrivacy, _Mapping]] = ..., use_daf: bool = ..., model: _Optional[_Union[Model, _Mapping]] = ..., data: _Optional[_Union[Data, _Mapping]] = ..., targets: _Optional[_Iterable[str]] = ...) -> None: ...

class TaskMode(_message.Message):
    __slots__ = ()
    class Enum(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[TaskMode.Enum]
        TRAINING_ONLY: _ClassVar[TaskMode.Enum]
        TRAINING_AND_EVAL: _ClassVar[TaskMode.Enum]
        EVAL_ONLY: _ClassVar[TaskMode.Enum]
        STATISTICS: _ClassVar[TaskMode.Enum]
    UNKNOWN: TaskMode.Enum
    TRAINING_ONLY: TaskMode.Enum
    TRAINING_AND_EVAL: TaskMode.Enum
    EVAL_ONLY: TaskMode.Enum
    STATISTICS: TaskMode.Enum
    def __init__(self) -> None: ...

class Model(_message.Message):
    __slots__ = ("path", "loss", "from_logits", "class_names", "ignore_class", "class_weights", "label_dtype", "label_shape", "outputs", "initialize_adapters", "adapted_to_public_data", "outcome_share")
    PATH_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    FROM_LOGITS_FIELD_NUMBER: _ClassVar[int]
    CLASS_NAMES_FIELD_NUMBER: _ClassVar[int]
    IGNORE_CLASS_FIELD_NUMBER: _ClassVar[int]
    CLASS_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    LABEL_DTYPE_FIELD_NUMBER: _ClassVar[int]
    LABEL_SHAPE_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    INITIALIZE_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    ADAPTED_TO_PUBLIC_DATA_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_SHARE_FIELD_NUMBER: _ClassVar[int]
    path: str
    loss: str
    from_logits: bool
    class_names: _containers.RepeatedScalarFieldContainer[str]
    ignore_class: int
    class_weights: _containers.RepeatedScalarFieldContainer[float]
    label_dtype: str
    label_shape: _containers.RepeatedScalarFieldContainer[int]
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    initialize_adapters: bool
    adapted_to_public_data: bool
    outcome_share: float
    def __init__(self, path: _Optional[str] = ..., loss: _Optional[str] = ..., from_logits: bool = ..., class_names: _Optional[_Iterable[str]] = ..., ignore_class: _Optional[int] = ..., class_weights: _Optional[_Iterable[float]] = ..., label_dtype: _Optional[str] = ..., label_shape: _Optional[_Iterable[int]] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., initialize_adapters: bool = ..., adapted_to_public_data: bool = ..., outcome_share: _Optional[float] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("name", "loss", "from_logits", "class_names", "ignore_class", "class_weights", "label_dtype", "label_shape", "loss_weight", "label_column")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    FROM_LOGITS_FIELD_NUMBER: _ClassVar[int]
    CLASS_NAMES_FIELD_NUMBER: _ClassVar[int]
    IGNORE_CLASS_FIELD_NUMBER: _ClassVar[int]
    CLASS_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    LABEL_DTYPE_FIELD_NUMBER: _ClassVar[int]
    LABEL_SHAPE_FIELD_NUMBER: _ClassVar[int]
    LOSS_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    LABEL_COLUMN_FIELD_NUMBER: _ClassVar[int]
    name: str
    loss: str
    from_logits: bool
    class_names: _containers.RepeatedScalarFieldContainer[str]
    ignore_class: int
    class_weights: _containers.RepeatedScalarFieldContainer[float]
    label_dtype: str
    label_shape: _containers.RepeatedScalarFieldContainer[int]
    loss_weight: float
    label_column: str
    def __init__(self, name: _Optional[str] = ..., loss: _Optional[str] = ..., from_logits: bool = ..., class_names: _Optional[_Iterable[str]] = ..., ignore_class: _Optional[int] = ..., class_weights: _Optional[_Iterable[float]] = ..., label_dtype: _Optional[str] = ..., label_shape: _Optional[_Iterable[int]] = ..., loss_weight: _Optional[float] = ..., label_column: _Optional[str] = ...) -> None: ...

class Data(_message.Message):
    __slots__ = ("label_column", "client_column", "input_columns", "ignore_columns", "fill_missing", "weight_column", "columns", "statistics", "statistics_task", "person_column")
    LABEL_COLUMN_FIELD_NUMBER: _ClassVar[int]
    CLIENT_COLUMN_FIELD_NUMBER: _ClassVar[int]
    INPUT_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FILL_MISSING_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_COLUMN_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_TASK_FIELD_NUMBER: _ClassVar[int]
    PERSON_COLUMN_FIELD_NUMBER: _ClassVar[int]
    label_column: str
    client_column: str
    input_columns: _containers.RepeatedScalarFieldContainer[str]
    ignore_columns: _containers.RepeatedScalarFieldContainer[str]
    fill_missing: _containers.RepeatedCompositeFieldContainer[FillMissing]
    weight_column: str
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    statistics: str
    statistics_task: str
    person_column: str
    def __init__(self, label_column: _Optional[str] = ..., client_column: _Optional[str] = ..., input_columns: _Optional[_Iterable[str]] = ..., ignore_columns: _Optional[_Iterable[str]] = ..., fill_missing: _Optional[_Iterable[_Union[FillMissing, _Mapping]]] = ..., weight_column: _Optional[str] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., statistics: _Optional[str] = ..., statistics_task: _Optional[str] = ..., person_column: _Optional[str] = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ("name", "min", "max", "mean", "deviation", "bins", "categories", "max_categories", "frequent_words", "sequence_length", "vocabulary", "alphabet", "longest_word", "max_prefixes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    DEVIATION_FIELD_NUMBER: _ClassVar[int]
    BINS_FIELD_NUMBER: _ClassVar[int]
    CATEGORIES_FIELD_NUMBER: _ClassVar[int]
    MAX_CATEGORIES_FIELD_NUMBER: _ClassVar[int]
    FREQUENT_WORDS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    ALPHABET_FIELD_NUMBER: _ClassVar[int]
    LONGEST_WORD_FIELD_NUMBER: _ClassVar[int]
    MAX_PREFIXES_FIELD_NUMBER: _ClassVar[int]
    name: str
    min: float
    max: float
    mean: float
    deviation: float
    bins: int
    categories: _containers.RepeatedScalarFieldContainer[str]
    max_categories: int
    frequent_words: int
    sequence_length: int
    vocabulary: _containers.RepeatedScalarFieldContainer[str]
    alphabet: str
    longest_word: int
    max_prefixes: int
    def __init__(self, name: _Optional[str] = ..., min: _Optional[float] = ..., max: _Optional[float] = ..., mean: _Optional[float] = ..., deviation: _Optional[float] = ..., bins: _Optional[int] = ..., categories: _Optional[_Iterable[str]] = ..., max_categories: _Optional[int] = ..., frequent_words: _Optional[int] = ..., sequence_length: _Optional[int] = ..., vocabulary: _Optional[_Iterable[str]] = ..., alphabet: _Optional[str] = ..., longest_word: _Optional[int] = ..., max_prefixes: _Optional[int] = ...) -> None: ...

class FillMissing(_message.Message):
    __slots__ = ("column", "value")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    column: str
    value: str
    def __init__(self, column: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...

class Policies(_message.Message):
    __slots__ = ("min_separation_policy", "data_availability_policy", "model_release_policy", "dataset_policy")
    MIN_SEPARATION_POLICY_FIELD_NUMBER: _ClassVar[int]
    DATA_AVAILABILITY_POLICY_FIELD_NUMBER: _ClassVar[int]
    MODEL_RELEASE_POLICY_FIELD_NUMBER: _ClassVar[int]
    DATASET_POLICY_FIELD_NUMBER: _ClassVar[int]
    min_separation_policy: MinimumSeparationPolicy
    data_availability_policy: DataAvailabilityPolicy
    model_release_policy: ModelReleasePolicy
    dataset_policy: DatasetPolicy
    def __init__(self, min_separation_policy: _Optional[_Union[MinimumSeparationPolicy, _Mapping]] = ..., data_availability_policy: _Optional[_Union[DataAvailabilityPolicy, _Mapping]] = ..., model_release_policy: _Optional[_Union[ModelReleasePolicy, _Mapping]] = ..., dataset_policy: _Optional[_Union[DatasetPolicy, _Mapping]] = ...) -> None: ...

class MinimumSeparationPolicy(_message.Message):
    __slots__ = ("current_index", "minimum_separation")
    CURRENT_INDEX_FIELD_NUMBER: _ClassVar[int]
    MINIMUM_SEPARATION_FIELD_NUMBER: _ClassVar[int]
    current_index: int
    minimum_separation: int
    def __init__(self, current_index: _Optional[int] = ..., minimum_separation: _Optional[int] = ...) -> None: ...

class DataAvailabilityPolicy(_message.Message):
    __slots__ = ("min_example_count",)
    MIN_EXAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
    min_example_count: int
    def __init__(self, min_example_count: _Optional[int] = ...) -> None: ...

class ModelReleasePolicy(_message.Message):
    __slots__ = ("dp_target_epsilon", "dp_delta", "num_max_training_rounds", "dp_total_epsilon")
    DP_TARGET_EPSILON_FIELD_NUMBER: _ClassVar[int]
    DP_DELTA_FIELD_NUMBER: _ClassVar[int]
    NUM_MAX_TRAINING_ROUNDS_FIELD_NUMBER: _ClassVar[int]
    DP_TOTAL_EPSILON_FIELD_NUMBER: _ClassVar[int]
    dp_target_epsilon: float
    dp_delta: float
    num_max_training_rounds: int
    dp_total_epsilon: float
    def __init__(self, dp_target_epsilon: _Optional[float] = ..., dp_delta: _Optional[float] = ..., num_max_training_rounds: _Optional[int] = ..., dp_total_epsilon: _Optional[float] = ...) -> None: ...

class DatasetPolicy(_message.Message):
    __slots__ = ("batch_size", "max_training_batches_per_client")
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_TRAINING_BATCHES_PER_CLIENT_FIELD_NUMBER: _ClassVar[int]
    batch_size: int
    max_training_batches_per_client: int
    def __init__(self, batch_size: _Optional[int] = ..., max_training_batches_per_client: _Optional[int] = ...) -> None: ...

class FederatedLearning(_message.Message):
    __slots__ = ("learning_process", "evaluation")
    LEARNING_PROCESS_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    learning_process: LearningProcess
    evaluation: Evaluation
    def __init__(self, learning_process: _Optional[_Union[LearningProcess, _Mapping]] = ..., evaluation: _Optional[_Union[Evaluation, _Mapping]] = ...) -> None: ...

class LearningProcess(_message.Message):
    __slots__ = ("type", "client_optimizer", "client_learning_rate", "server_optimizer", "server_learning_rate", "runtime_config", "metrics", "artifact_building", "proximal_strength", "server_momentum", "client_momentum", "client_epochs", "client_optimizer_parameters", "server_optimizer_parameters", "server_learning_rate_schedule")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    CLIENT_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    CLIENT_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    SERVER_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    SERVER_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_CONFIG_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    ARTIFACT_BUILDING_FIELD_NUMBER: _ClassVar[int]
    PROXIMAL_STRENGTH_FIELD_NUMBER: _ClassVar[int]
    SERVER_MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    CLIENT_MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    CLIENT_EPOCHS_FIELD_NUMBER: _ClassVar[int]
    CLIENT_OPTIMIZER_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    SERVER_OPTIMIZER_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    SERVER_LEARNING_RATE_SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    type: LearningAlgo.Enum
    client_optimizer: Optimizer.Enum
    client_learning_rate: float
    server_optimizer: Optimizer.Enum
    server_learning_rate: float
    runtime_config: RuntimeConfig
    metrics: _containers.RepeatedCompositeFieldContainer[Metric]
    artifact_building: ArtifactBuilding
    proximal_strength: float
    server_momentum: float
    client_momentum: float
    client_epochs: int
    client_optimizer_parameters: OptimizerParameters
    server_optimizer_parameters: OptimizerParameters
    server_learning_rate_schedule: LearningRateSchedule
    def __init__(self, type: _Optional[_Union[LearningAlgo.Enum, str]] = ..., client_optimizer: _Optional[_Union[Optimizer.Enum, str]] = ..., client_learning_rate: _Optional[float] = ..., server_optimizer: _Optional[_Union[Optimizer.Enum, str]] = ..., server_learning_rate: _Optional[float] = ..., runtime_config: _Optional[_Union[RuntimeConfig, _Mapping]] = ..., metrics: _Optional[_Iterable[_Union[Metric, _Mapping]]] = ..., artifact_building: _Optional[_Union[ArtifactBuilding, _Mapping]] = ..., proximal_strength: _Optional[float] = ..., server_momentum: _Optional[float] = ..., client_momentum: _Optional[float] = ..., client_epochs: _Optional[int] = ..., client_optimizer_parameters: _Optional[_Union[OptimizerParameters, _Mapping]] = ..., server_optimizer_parameters: _Optional[_Union[OptimizerParameters, _Mapping]] = ..., server_learning_rate_schedule: _Optional[_Union[LearningRateSchedule, _Mapping]] = ...) -> None: ...

class LearningAlgo(_message.Message):
    __slots__ = ()
    class Enum(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[LearningAlgo.Enum]
        FED_AVG: _ClassVar[LearningAlgo.Enum]
        FED_SGD: _ClassVar[LearningAlgo.Enum]
        FED_PROX: _ClassVar[LearningAlgo.Enum]
    UNKNOWN: LearningAlgo.Enum
    FED_AVG: LearningAlgo.Enum
    FED_SGD: LearningAlgo.Enum
    FED_PROX: LearningAlgo.Enum
    def __init__(self) -> None: ...

class Optimizer(_message.Message):
    __slots__ = ()
    class Enum(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[Optimizer.Enum]
        SGD: _ClassVar[Optimizer.Enum]
        ADAM: _ClassVar[Optimizer.Enum]
        ADAMW: _ClassVar[Optimizer.Enum]
        YOGI: _ClassVar[Optimizer.Enum]
        ADAGRAD: _ClassVar[Optimizer.Enum]
        RMSPROP: _ClassVar[Optimizer.Enum]
    UNKNOWN: Optimizer.Enum
    SGD: Optimizer.Enum
    ADAM: Optimizer.Enum
    ADAMW: Optimizer.Enum
    YOGI: Optimizer.Enum
    ADAGRAD: Optimizer.Enum
    RMSPROP: Optimizer.Enum
    def __init__(self) -> None: ...

class OptimizerParameters(_message.Message):
    __slots__ = ("beta_1", "beta_2", "epsilon", "weight_decay", "initial_preconditioner_value", "decay")
    BETA_1_FIELD_NUMBER: _ClassVar[int]
    BETA_2_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    INITIAL_PRECONDITIONER_VALUE_FIELD_NUMBER: _ClassVar[int]
    DECAY_FIELD_NUMBER: _ClassVar[int]
    beta_1: float
    beta_2: float
    epsilon: float
    weight_decay: float
    initial_preconditioner_value: float
    decay: float
    def __init__(self, beta_1: _Optional[float] = ..., beta_2: _Optional[float] = ..., epsilon: _Optional[float] = ..., weight_decay: _Optional[float] = ..., initial_preconditioner_value: _Optional[float] = ..., decay: _Optional[float] = ...) -> None: ...

class LearningRateSchedule(_message.Message):
    __slots__ = ("warmup_rounds", "decay", "decay_rounds", "final_fraction")
    WARMUP_ROUNDS_FIELD_NUMBER: _ClassVar[int]
    DECAY_FIELD_NUMBER: _ClassVar[int]
    DECAY_ROUNDS_FIELD_NUMBER: _ClassVar[int]
    FINAL_FRACTION_FIELD_NUMBER: _ClassVar[int]
    warmup_rounds: int
    decay: Decay.Enum
    decay_rounds: int
    final_fraction: float
    def __init__(self, warmup_rounds: _Optional[int] = ..., decay: _Optional[_Union[Decay.Enum, str]] = ..., decay_rounds: _Optional[int] = ..., final_fraction: _Optional[float] = ...) -> None: ...

class Decay(_message.Message):
    __slots__ = ()
    class Enum(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[Decay.Enum]
        CONSTANT: _ClassVar[Decay.Enum]
        COSINE: _ClassVar[Decay.Enum]
        EXPONENTIAL: _ClassVar[Decay.Enum]
    UNKNOWN: Decay.Enum
    CONSTANT: Decay.Enum
    COSINE: Decay.Enum
    EXPONENTIAL: Decay.Enum
    def __init__(self) -> None: ...

class RuntimeConfig(_message.Message):
    __slots__ = ("report_goal", "over_selection_rate", "example_selector_uri")
    REPORT_GOAL_FIELD_NUMBER: _ClassVar[int]
    OVER_SELECTION_RATE_FIELD_NUMBER: _ClassVar[int]
    EXAMPLE_SELECTOR_URI_FIELD_NUMBER: _ClassVar[int]
    report_goal: int
    over_selection_rate: float
    example_selector_uri: str
    def __init__(self, report_goal: _Optional[int] = ..., over_selection_rate: _Optional[float] = ..., example_selector_uri: _Optional[str] = ...) -> None: ...

class Metric(_message.Message):
    __slots__ = ("name", "parameter", "output")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    name: str
    parameter: str
    output: str
    def __init__(self, name: _Optional[str] = ..., parameter: _Optional[str] = ..., output: _Optional[str] = ...) -> None: ...

class ArtifactBuilding(_message.Message):
    __slots__ = ("plan_url", "client_plan_url", "checkpoint_url")
    PLAN_URL_FIELD_NUMBER: _ClassVar[int]
    CLIENT_PLAN_URL_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_URL_FIELD_NUMBER: _ClassVar[int]
    plan_url: str
    client_plan_url: str
    checkpoint_url: str
    def __init__(self, plan_url: _Optional[str] = ..., client_plan_url: _Optional[str] = ..., checkpoint_url: _Optional[str] = ...) -> None: ...

class Evaluation(_message.Message):
    __slots__ = ("source_training_population", "checkpoint_selector", "evaluation_traffic", "report_goal", "over_selection_rate", "example_selector_uri", "artifact_building", "source_training_task_id", "max_participations")
    SOURCE_TRAINING_POPULATION_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_SELECTOR_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    REPORT_GOAL_FIELD_NUMBER: _ClassVar[int]
    OVER_SELECTION_RATE_FIELD_NUMBER: _ClassVar[int]
    EXAMPLE_SELECTOR_URI_FIELD_NUMBER: _ClassVar[int]
    ARTIFACT_BUILDING_FIELD_NUMBER: _ClassVar[int]
    SOURCE_TRAINING_TASK_ID_FIELD_NUMBER: _ClassVar[int]
    MAX_PARTICIPATIONS_FIELD_NUMBER: _ClassVar[int]
    source_training_population: str
    checkpoint_selector: str
    evaluation_traffic: float
    report_goal: int
    over_selection_rate: float
    example_selector_uri: str
    artifact_building: ArtifactBuilding
    source_training_task_id: int
    max_participations: int
    def __init__(self, source_training_population: _Optional[str] = ..., checkpoint_selector: _Optional[str] = ..., evaluation_traffic: _Optional[float] = ..., report_goal: _Optional[int] = ..., over_selection_rate: _Optional[float] = ..., example_selector_uri: _Optional[str] = ..., artifact_building: _Optional[_Union[ArtifactBuilding, _Mapping]] = ..., source_training_task_id: _Optional[int] = ..., max_participations: _Optional[int] = ...) -> None: ...

class DifferentialPrivacy(_message.Message):
    __slots__ = ("type", "noise_multiplier", "clip_norm", "init_clip_norm", "sampling", "population_size", "max_participations", "clipped_count_stddev", "release_only_noised_values", "blt_decays", "blt_scales", "metrics_share", "metrics_cap", "earlier_tasks", "unit", "records_per_site", "bands", "band_coefficients", "noise_tuned_for", "exact_metrics", "public_data_tasks", "max_examples_per_participant", "persons_per_site", "max_examples_per_person", "sites_per_person", "sites", "secure_aggregation")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    NOISE_MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
    CLIP_NORM_FIELD_NUMBER: _ClassVar[int]
    INIT_CLIP_NORM_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    POPULATION_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_PARTICIPATIONS_FIELD_NUMBER: _ClassVar[int]
    CLIPPED_COUNT_STDDEV_FIELD_NUMBER: _ClassVar[int]
    RELEASE_ONLY_NOISED_VALUES_FIELD_NUMBER: _ClassVar[int]
    BLT_DECAYS_FIELD_NUMBER: _ClassVar[int]
    BLT_SCALES_FIELD_NUMBER: _ClassVar[int]
    METRICS_SHARE_FIELD_NUMBER: _ClassVar[int]
    METRICS_CAP_FIELD_NUMBER: _ClassVar[int]
    EARLIER_TASKS_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    RECORDS_PER_SITE_FIELD_NUMBER: _ClassVar[int]
    BANDS_FIELD_NUMBER: _ClassVar[int]
    BAND_COEFFICIENTS_FIELD_NUMBER: _ClassVar[int]
    NOISE_TUNED_FOR_FIELD_NUMBER: _ClassVar[int]
    EXACT_METRICS_FIELD_NUMBER: _ClassVar[int]
    PUBLIC_DATA_TASKS_FIELD_NUMBER: _ClassVar[int]
    MAX_EXAMPLES_PER_PARTICIPANT_FIELD_NUMBER: _ClassVar[int]
    PERSONS_PER_SITE_FIELD_NUMBER: _ClassVar[int]
    MAX_EXAMPLES_PER_PERSON_FIELD_NUMBER: _ClassVar[int]
    SITES_PER_PERSON_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    SECURE_AGGREGATION_FIELD_NUMBER: _ClassVar[int]
    type: DpAggregator.Enum
    noise_multiplier: float
    clip_norm: float
    init_clip_norm: float
    sampling: Sampling.Enum
    population_size: int
    max_participations: int
    clipped_count_stddev: float
    release_only_noised_values: bool
    blt_decays: _containers.RepeatedScalarFieldContainer[float]
    blt_scales: _containers.RepeatedScalarFieldContainer[float]
    metrics_share: float
    metrics_cap: float
    earlier_tasks: _containers.RepeatedScalarFieldContainer[str]
    unit: PrivacyUnit.Enum
    records_per_site: int
    bands: int
    band_coefficients: _containers.RepeatedScalarFieldContainer[float]
    noise_tuned_for: NoiseTuning.Enum
    exact_metrics: bool
    public_data_tasks: _containers.RepeatedScalarFieldContainer[str]
    max_examples_per_participant: int
    persons_per_site: int
    max_examples_per_person: int
    sites_per_person: int
    sites: _containers.RepeatedCompositeFieldContainer[Site]
    secure_aggregation: SecureAggregation
    def __init__(self, type: _Optional[_Union[DpAggregator.Enum, str]] = ..., noise_multiplier: _Optional[float] = ..., clip_norm: _Optional[float] = ..., init_clip_norm: _Optional[float] = ..., sampling: _Optional[_Union[Sampling.Enum, str]] = ..., population_size: _Optional[int] = ..., max_participations: _Optional[int] = ..., clipped_count_stddev: _Optional[float] = ..., release_only_noised_values: bool = ..., blt_decays: _Optional[_Iterable[float]] = ..., blt_scales: _Optional[_Iterable[float]] = ..., metrics_share: _Optional[float] = ..., metrics_cap: _Optional[float] = ..., earlier_tasks: _Optional[_Iterable[str]] = ..., unit: _Optional[_Union[PrivacyUnit.Enum, str]] = ..., records_per_site: _Optional[int] = ..., bands: _Optional[int] = ..., band_coefficients: _Optional[_Iterable[float]] = ..., noise_tuned_for: _Optional[_Union[NoiseTuning.Enum, str]] = ..., exact_metrics: bool = ..., public_data_tasks: _Optional[_Iterable[str]] = ..., max_examples_per_participant: _Optional[int] = ..., persons_per_site: _Optional[int] = ..., max_examples_per_person: _Optional[int] = ..., sites_per_person: _Optional[int] = ..., sites: _Optional[_Iterable[_Union[Site, _Mapping]]] = ..., secure_aggregation: _Optional[_Union[SecureAggregation, _Mapping]] = ...) -> None: ...

class SecureAggregation(_message.Message):
    __slots__ = ("keyholder_key",)
    KEYHOLDER_KEY_FIELD_NUMBER: _ClassVar[int]
    keyholder_key: str
    def __init__(self, keyholder_key: _Optional[str] = ...) -> None: ...

class Site(_message.Message):
    __slots__ = ("name", "size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    size: int
    def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...

class NoiseTuning(_message.Message):
    __slots__ = ()
    class Enum(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[NoiseTuning.Enum]
        PREFIX_SUMS: _ClassVar[NoiseTuning.Enum]
        FINAL_MODEL: _ClassVar[NoiseTuning.Enum]
    UNKNOWN: NoiseTuning.Enum
    PREFIX_SUMS: NoiseTuning.Enum
    FINAL_MODEL: NoiseTuning.Enum
    def __init__(self) -> None: ...

class PrivacyUnit(_message.Message):
    __slots__ = ()
    class Enum(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[PrivacyUnit.Enum]
        PARTICIPANT: _ClassVar[PrivacyUnit.Enum]
        RECORD: _ClassVar[PrivacyUnit.Enum]
        PERSON: _ClassVar[PrivacyUnit.Enum]
    UNKNOWN: PrivacyUnit.Enum
    PARTICIPANT: PrivacyUnit.Enum
    RECORD: PrivacyUnit.Enum
    PERSON: PrivacyUnit.Enum
    def __init__(self) -> None: ...

class DpAggregator(_message.Message):
    __slots__ = ()
    class Enum(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[DpAggregator.Enum]
        FIXED_GAUSSIAN: _ClassVar[DpAggregator.Enum]
        TREE_AGGREGATION: _ClassVar[DpAggregator.Enum]
        ADAPTIVE_GAUSSIAN: _ClassVar[DpAggregator.Enum]
        ADAPTIVE_TREE: _ClassVar[DpAggregator.Enum]
        BLT: _ClassVar[DpAggregator.Enum]
        AUTO: _ClassVar[DpAggregator.Enum]
        BANDED: _ClassVar[DpAggregator.Enum]
    UNKNOWN: DpAggregator.Enum
    FIXED_GAUSSIAN: DpAggregator.Enum
    TREE_AGGREGATION: DpAggregator.Enum
    ADAPTIVE_GAUSSIAN: DpAggregator.Enum
    ADAPTIVE_TREE: DpAggregator.Enum
    BLT: DpAggregator.Enum
    AUTO: DpAggregator.Enum
    BANDED: DpAggregator.Enum
    def __init__(self) -> None: ...

class Sampling(_message.Message):
    __slots__ = ()
    class Enum(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[Sampling.Enum]
        POISSON: _ClassVar[Sampling.Enum]
        NONE: _ClassVar[Sampling.Enum]
    UNKNOWN: Sampling.Enum
    POISSON: Sampling.Enum
    NONE: Sampling.Enum
    def __init__(self) -> None: ...
