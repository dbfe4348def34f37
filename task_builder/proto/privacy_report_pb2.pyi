from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PrivacyReport(_message.Message):
    __slots__ = ("verdict", "summary", "epsilon", "delta", "target_epsilon", "noise_multiplier", "epsilon_without_sampling", "rho", "sensitivity_squared", "max_loss", "assumptions", "not_covered", "enforced", "trust", "unit", "adjacency", "accountant", "mechanism", "participation", "noise", "epsilon_by_round", "comparison", "conditions", "unconditional_epsilon", "unconditional_delta", "metrics", "total_epsilon", "total_target_epsilon", "unconditional_total_epsilon", "tasks", "why_no_total", "initial_weights", "records", "epsilon_against_server", "keyholder_key", "odds")
    class Verdict(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        VERDICT_UNKNOWN: _ClassVar[PrivacyReport.Verdict]
        GUARANTEED: _ClassVar[PrivacyReport.Verdict]
        OVER_BUDGET: _ClassVar[PrivacyReport.Verdict]
        NO_GUARANTEE: _ClassVar[PrivacyReport.Verdict]
        CONDITIONAL: _ClassVar[PrivacyReport.Verdict]
    VERDICT_UNKNOWN: PrivacyReport.Verdict
    GUARANTEED: PrivacyReport.Verdict
    OVER_BUDGET: PrivacyReport.Verdict
    NO_GUARANTEE: PrivacyReport.Verdict
    CONDITIONAL: PrivacyReport.Verdict
    class Condition(_message.Message):
        __slots__ = ("field", "target", "description", "unbounded")
        FIELD_FIELD_NUMBER: _ClassVar[int]
        TARGET_FIELD_NUMBER: _ClassVar[int]
        DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
        UNBOUNDED_FIELD_NUMBER: _ClassVar[int]
        field: str
        target: str
        description: str
        unbounded: bool
        def __init__(self, field: _Optional[str] = ..., target: _Optional[str] = ..., description: _Optional[str] = ..., unbounded: bool = ...) -> None: ...
    class Metrics(_message.Message):
        __slots__ = ("share", "outcome_share", "cap", "bound", "training_noise_multiplier", "evaluation_noise_multiplier", "evaluations", "max_evaluations_joined", "standard_errors")
        class Error(_message.Message):
            __slots__ = ("metric", "training", "evaluation", "useless", "least_outcome_share")
            METRIC_FIELD_NUMBER: _ClassVar[int]
            TRAINING_FIELD_NUMBER: _ClassVar[int]
            EVALUATION_FIELD_NUMBER: _ClassVar[int]
            USELESS_FIELD_NUMBER: _ClassVar[int]
            LEAST_OUTCOME_SHARE_FIELD_NUMBER: _ClassVar[int]
            metric: str
            training: float
            evaluation: float
            useless: bool
            least_outcome_share: float
            def __init__(self, metric: _Optional[str] = ..., training: _Optional[float] = ..., evaluation: _Optional[float] = ..., useless: bool = ..., least_outcome_share: _Optional[float] = ...) -> None: ...
        SHARE_FIELD_NUMBER: _ClassVar[int]
        OUTCOME_SHARE_FIELD_NUMBER: _ClassVar[int]
        CAP_FIELD_NUMBER: _ClassVar[int]
        BOUND_FIELD_NUMBER: _ClassVar[int]
        TRAINING_NOISE_MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
        EVALUATION_NOISE_MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
        EVALUATIONS_FIELD_NUMBER: _ClassVar[int]
        MAX_EVALUATIONS_JOINED_FIELD_NUMBER: _ClassVar[int]
        STANDARD_ERRORS_FIELD_NUMBER: _ClassVar[int]
        share: float
        outcome_share: float
        cap: float
        bound: float
        training_noise_multiplier: float
        evaluation_noise_multiplier: float
        evaluations: int
        max_evaluations_joined: int
        standard_errors: _containers.RepeatedCompositeFieldContainer[PrivacyReport.Metrics.Error]
        def __init__(self, share: _Optional[float] = ..., outcome_share: _Optional[float] = ..., cap: _Optional[float] = ..., bound: _Optional[float] = ..., training_noise_multiplier: _Optional[float] = ..., evaluation_noise_multiplier: _Optional[float] = ..., evaluations: _Optional[int] = ..., max_evaluations_joined: _Optional[int] = ..., standard_errors: _Optional[_Iterable[_Union[PrivacyReport.Metrics.Error, _Mapping]]] = ...) -> None: ...
    class Mechanism(_message.Message):
        __slots__ = ("type", "description", "chosen_automatically", "clip_norm", "update_noise_multiplier", "clipped_count_stddev", "tree_rounds", "blt_decays", "blt_scales", "band_coefficients", "band_bytes", "tuned_for_final_model")
        TYPE_FIELD_NUMBER: _ClassVar[int]
        DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
        CHOSEN_AUTOMATICALLY_FIELD_NUMBER: _ClassVar[int]
        CLIP_NORM_FIELD_NUMBER: _ClassVar[int]
        UPDATE_NOISE_MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
        CLIPPED_COUNT_STDDEV_FIELD_NUMBER: _ClassVar[int]
        TREE_ROUNDS_FIELD_NUMBER: _ClassVar[int]
        BLT_DECAYS_FIELD_NUMBER: _ClassVar[int]
        BLT_SCALES_FIELD_NUMBER: _ClassVar[int]
        BAND_COEFFICIENTS_FIELD_NUMBER: _ClassVar[int]
        BAND_BYTES_FIELD_NUMBER: _ClassVar[int]
        TUNED_FOR_FINAL_MODEL_FIELD_NUMBER: _ClassVar[int]
        type: str
        description: str
        chosen_automatically: bool
        clip_norm: float
        update_noise_multiplier: float
        clipped_count_stddev: float
        tree_rounds: _containers.RepeatedScalarFieldContainer[int]
        blt_decays: _containers.RepeatedScalarFieldContainer[float]
        blt_scales: _containers.RepeatedScalarFieldContainer[float]
        band_coefficients: _containers.RepeatedScalarFieldContainer[float]
        band_bytes: int
        tuned_for_final_model: bool
        def __init__(self, type: _Optional[str] = ..., description: _Optional[str] = ..., chosen_automatically: bool = ..., clip_norm: _Optional[float] = ..., update_noise_multiplier: _Optional[float] = ..., clipped_count_stddev: _Optional[float] = ..., tree_rounds: _Optional[_Iterable[int]] = ..., blt_decays: _Optional[_Iterable[float]] = ..., blt_scales: _Optional[_Iterable[float]] = ..., band_coefficients: _Optional[_Iterable[float]] = ..., band_bytes: _Optional[int] = ..., tuned_for_final_model: bool = ...) -> None: ...
    class Participation(_message.Message):
        __slots__ = ("rounds", "sampling", "population_size", "sampling_probability", "gap", "max_participations", "sampling_enforced", "groups")
        ROUNDS_FIELD_NUMBER: _ClassVar[int]
        SAMPLING_FIELD_NUMBER: _ClassVar[int]
        POPULATION_SIZE_FIELD_NUMBER: _ClassVar[int]
        SAMPLING_PROBABILITY_FIELD_NUMBER: _ClassVar[int]
        GAP_FIELD_NUMBER: _ClassVar[int]
        MAX_PARTICIPATIONS_FIELD_NUMBER: _ClassVar[int]
        SAMPLING_ENFORCED_FIELD_NUMBER: _ClassVar[int]
        GROUPS_FIELD_NUMBER: _ClassVar[int]
        rounds: int
        sampling: str
        population_size: int
        sampling_probability: float
        gap: int
        max_participations: int
        sampling_enforced: bool
        groups: int
        def __init__(self, rounds: _Optional[int] = ..., sampling: _Optional[str] = ..., population_size: _Optional[int] = ..., sampling_probability: _Optional[float] = ..., gap: _Optional[int] = ..., max_participations: _Optional[int] = ..., sampling_enforced: bool = ..., groups: _Optional[int] = ...) -> None: ...
    class Noise(_message.Message):
        __slots__ = ("mean_update_stddev", "first_round_stddev", "largest_round_stddev", "largest_prefix_sum_stddev", "over_selection_scale", "explanation", "step_stddev", "model_stddev", "most_parameters")
        MEAN_UPDATE_STDDEV_FIELD_NUMBER: _ClassVar[int]
        FIRST_ROUND_STDDEV_FIELD_NUMBER: _ClassVar[int]
        LARGEST_ROUND_STDDEV_FIELD_NUMBER: _ClassVar[int]
        LARGEST_PREFIX_SUM_STDDEV_FIELD_NUMBER: _ClassVar[int]
        OVER_SELECTION_SCALE_FIELD_NUMBER: _ClassVar[int]
        EXPLANATION_FIELD_NUMBER: _ClassVar[int]
        STEP_STDDEV_FIELD_NUMBER: _ClassVar[int]
        MODEL_STDDEV_FIELD_NUMBER: _ClassVar[int]
        MOST_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
        mean_update_stddev: float
        first_round_stddev: float
        largest_round_stddev: float
        largest_prefix_sum_stddev: float
        over_selection_scale: float
        explanation: str
        step_stddev: float
        model_stddev: float
        most_parameters: float
        def __init__(self, mean_update_stddev: _Optional[float] = ..., first_round_stddev: _Optional[float] = ..., largest_round_stddev: _Optional[float] = ..., largest_prefix_sum_stddev: _Optional[float] = ..., over_selection_scale: _Optional[float] = ..., explanation: _Optional[str] = ..., step_stddev: _Optional[float] = ..., model_stddev: _Optional[float] = ..., most_parameters: _Optional[float] = ...) -> None: ...
    class Records(_message.Message):
        __slots__ = ("records_per_site", "batch_size", "steps_in_a_round", "max_examples_per_person", "sites_per_person", "sites")
        class Site(_message.Message):
            __slots__ = ("name", "size")
            NAME_FIELD_NUMBER: _ClassVar[int]
            SIZE_FIELD_NUMBER: _ClassVar[int]
            name: str
            size: int
            def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...
        RECORDS_PER_SITE_FIELD_NUMBER: _ClassVar[int]
        BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
        STEPS_IN_A_ROUND_FIELD_NUMBER: _ClassVar[int]
        MAX_EXAMPLES_PER_PERSON_FIELD_NUMBER: _ClassVar[int]
        SITES_PER_PERSON_FIELD_NUMBER: _ClassVar[int]
        SITES_FIELD_NUMBER: _ClassVar[int]
        records_per_site: int
        batch_size: int
        steps_in_a_round: int
        max_examples_per_person: int
        sites_per_person: int
        sites: _containers.RepeatedCompositeFieldContainer[PrivacyReport.Records.Site]
        def __init__(self, records_per_site: _Optional[int] = ..., batch_size: _Optional[int] = ..., steps_in_a_round: _Optional[int] = ..., max_examples_per_person: _Optional[int] = ..., sites_per_person: _Optional[int] = ..., sites: _Optional[_Iterable[_Union[PrivacyReport.Records.Site, _Mapping]]] = ...) -> None: ...
    class Spend(_message.Message):
        __slots__ = ("rounds", "epsilon")
        ROUNDS_FIELD_NUMBER: _ClassVar[int]
        EPSILON_FIELD_NUMBER: _ClassVar[int]
        rounds: int
        epsilon: float
        def __init__(self, rounds: _Optional[int] = ..., epsilon: _Optional[float] = ...) -> None: ...
    class Candidate(_message.Message):
        __slots__ = ("type", "sampling", "noise_multiplier", "largest_prefix_sum_stddev", "max_loss", "chosen", "final_model_stddev")
        TYPE_FIELD_NUMBER: _ClassVar[int]
        SAMPLING_FIELD_NUMBER: _ClassVar[int]
        NOISE_MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
        LARGEST_PREFIX_SUM_STDDEV_FIELD_NUMBER: _ClassVar[int]
        MAX_LOSS_FIELD_NUMBER: _ClassVar[int]
        CHOSEN_FIELD_NUMBER: _ClassVar[int]
        FINAL_MODEL_STDDEV_FIELD_NUMBER: _ClassVar[int]
        type: str
        sampling: str
        noise_multiplier: float
        largest_prefix_sum_stddev: float
        max_loss: float
        chosen: bool
        final_model_stddev: float
        def __init__(self, type: _Optional[str] = ..., sampling: _Optional[str] = ..., noise_multiplier: _Optional[float] = ..., largest_prefix_sum_stddev: _Optional[float] = ..., max_loss: _Optional[float] = ..., chosen: bool = ..., final_model_stddev: _Optional[float] = ...) -> None: ...
    class Odds(_message.Message):
        __slots__ = ("best_guess", "most_found", "false_alarms")
        BEST_GUESS_FIELD_NUMBER: _ClassVar[int]
        MOST_FOUND_FIELD_NUMBER: _ClassVar[int]
        FALSE_ALARMS_FIELD_NUMBER: _ClassVar[int]
        best_guess: float
        most_found: float
        false_alarms: float
        def __init__(self, best_guess: _Optional[float] = ..., most_found: _Optional[float] = ..., false_alarms: _Optional[float] = ...) -> None: ...
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    TARGET_EPSILON_FIELD_NUMBER: _ClassVar[int]
    NOISE_MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
    EPSILON_WITHOUT_SAMPLING_FIELD_NUMBER: _ClassVar[int]
    RHO_FIELD_NUMBER: _ClassVar[int]
    SENSITIVITY_SQUARED_FIELD_NUMBER: _ClassVar[int]
    MAX_LOSS_FIELD_NUMBER: _ClassVar[int]
    ASSUMPTIONS_FIELD_NUMBER: _ClassVar[int]
    NOT_COVERED_FIELD_NUMBER: _ClassVar[int]
    ENFORCED_FIELD_NUMBER: _ClassVar[int]
    TRUST_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    ADJACENCY_FIELD_NUMBER: _ClassVar[int]
    ACCOUNTANT_FIELD_NUMBER: _ClassVar[int]
    MECHANISM_FIELD_NUMBER: _ClassVar[int]
    PARTICIPATION_FIELD_NUMBER: _ClassVar[int]
    NOISE_FIELD_NUMBER: _ClassVar[int]
    EPSILON_BY_ROUND_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_FIELD_NUMBER: _ClassVar[int]
    CONDITIONS_FIELD_NUMBER: _ClassVar[int]
    UNCONDITIONAL_EPSILON_FIELD_NUMBER: _ClassVar[int]
    UNCONDITIONAL_DELTA_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_EPSILON_FIELD_NUMBER: _ClassVar[int]
    TOTAL_TARGET_EPSILON_FIELD_NUMBER: _ClassVar[int]
    UNCONDITIONAL_TOTAL_EPSILON_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    WHY_NO_TOTAL_FIELD_NUMBER: _ClassVar[int]
    INITIAL_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    EPSILON_AGAINST_SERVER_FIELD_NUMBER: _ClassVar[int]
    KEYHOLDER_KEY_FIELD_NUMBER: _ClassVar[int]
    ODDS_FIELD_NUMBER: _ClassVar[int]
    verdict: PrivacyReport.Verdict
    summary: str
    epsilon: float
    delta: float
    target_epsilon: float
    noise_multiplier: float
    epsilon_without_sampling: float
    rho: float
    sensitivity_squared: float
    max_loss: float
    assumptions: _containers.RepeatedScalarFieldContainer[str]
    not_covered: _containers.RepeatedScalarFieldContainer[str]
    enforced: _containers.RepeatedScalarFieldContainer[str]
    trust: str
    unit: str
    adjacency: str
    accountant: str
    mechanism: PrivacyReport.Mechanism
    participation: PrivacyReport.Participation
    noise: PrivacyReport.Noise
    epsilon_by_round: _containers.RepeatedCompositeFieldContainer[PrivacyReport.Spend]
    comparison: _containers.RepeatedCompositeFieldContainer[PrivacyReport.Candidate]
    conditions: _containers.RepeatedCompositeFieldContainer[PrivacyReport.Condition]
    unconditional_epsilon: float
    unconditional_delta: float
    metrics: PrivacyReport.Metrics
    total_epsilon: float
    total_target_epsilon: float
    unconditional_total_epsilon: float
    tasks: _containers.RepeatedCompositeFieldContainer[TaskRecord]
    why_no_total: str
    initial_weights: str
    records: PrivacyReport.Records
    epsilon_against_server: float
    keyholder_key: str
    odds: PrivacyReport.Odds
    def __init__(self, verdict: _Optional[_Union[PrivacyReport.Verdict, str]] = ..., summary: _Optional[str] = ..., epsilon: _Optional[float] = ..., delta: _Optional[float] = ..., target_epsilon: _Optional[float] = ..., noise_multiplier: _Optional[float] = ..., epsilon_without_sampling: _Optional[float] = ..., rho: _Optional[float] = ..., sensitivity_squared: _Optional[float] = ..., max_loss: _Optional[float] = ..., assumptions: _Optional[_Iterable[str]] = ..., not_covered: _Optional[_Iterable[str]] = ..., enforced: _Optional[_Iterable[str]] = ..., trust: _Optional[str] = ..., unit: _Optional[str] = ..., adjacency: _Optional[str] = ..., accountant: _Optional[str] = ..., mechanism: _Optional[_Union[PrivacyReport.Mechanism, _Mapping]] = ..., participation: _Optional[_Union[PrivacyReport.Participation, _Mapping]] = ..., noise: _Optional[_Union[PrivacyReport.Noise, _Mapping]] = ..., epsilon_by_round: _Optional[_Iterable[_Union[PrivacyReport.Spend, _Mapping]]] = ..., comparison: _Optional[_Iterable[_Union[PrivacyReport.Candidate, _Mapping]]] = ..., conditions: _Optional[_Iterable[_Union[PrivacyReport.Condition, _Mapping]]] = ..., unconditional_epsilon: _Optional[float] = ..., unconditional_delta: _Optional[float] = ..., metrics: _Optional[_Union[PrivacyReport.Metrics, _Mapping]] = ..., total_epsilon: _Optional[float] = ..., total_target_epsilon: _Optional[float] = ..., unconditional_total_epsilon: _Optional[float] = ..., tasks: _Optional[_Iterable[_Union[TaskRecord, _Mapping]]] = ..., why_no_total: _Optional[str] = ..., initial_weights: _Optional[str] = ..., records: _Optional[_Union[PrivacyReport.Records, _Mapping]] = ..., epsilon_against_server: _Optional[float] = ..., keyholder_key: _Optional[str] = ..., odds: _Optional[_Union[PrivacyReport.Odds, _Mapping]] = ...) -> None: ...

class TaskRecord(_message.Message):
    __slots__ = ("id", "name", "units", "epsilon", "delta", "cost", "conditions", "unconditional_cost", "no_guarantee", "simulated", "releases_exact_values", "total_so_far", "public_data", "targets", "only_evaluates")
    class Sampled(_message.Message):
        __slots__ = ("noise_multiplier", "probability", "times")
        NOISE_MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
        PROBABILITY_FIELD_NUMBER: _ClassVar[int]
        TIMES_FIELD_NUMBER: _ClassVar[int]
        noise_multiplier: float
        probability: float
        times: int
        def __init__(self, noise_multiplier: _Optional[float] = ..., probability: _Optional[float] = ..., times: _Optional[int] = ...) -> None: ...
    class Cost(_message.Message):
        __slots__ = ("mu", "sampled")
        MU_FIELD_NUMBER: _ClassVar[int]
        SAMPLED_FIELD_NUMBER: _ClassVar[int]
        mu: float
        sampled: _containers.RepeatedCompositeFieldContainer[TaskRecord.Sampled]
        def __init__(self, mu: _Optional[float] = ..., sampled: _Optional[_Iterable[_Union[TaskRecord.Sampled, _Mapping]]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    UNITS_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    CONDITIONS_FIELD_NUMBER: _ClassVar[int]
    UNCONDITIONAL_COST_FIELD_NUMBER: _ClassVar[int]
    NO_GUARANTEE_FIELD_NUMBER: _ClassVar[int]
    SIMULATED_FIELD_NUMBER: _ClassVar[int]
    RELEASES_EXACT_VALUES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SO_FAR_FIELD_NUMBER: _ClassVar[int]
    PUBLIC_DATA_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    ONLY_EVALUATES_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    units: _containers.RepeatedScalarFieldContainer[str]
    epsilon: float
    delta: float
    cost: TaskRecord.Cost
    conditions: _containers.RepeatedScalarFieldContainer[str]
    unconditional_cost: TaskRecord.Cost
    no_guarantee: str
    simulated: bool
    releases_exact_values: bool
    total_so_far: float
    public_data: bool
    targets: _containers.RepeatedScalarFieldContainer[str]
    only_evaluates: bool
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., units: _Optional[_Iterable[str]] = ..., epsilon: _Optional[float] = ..., delta: _Optional[float] = ..., cost: _Optional[_Union[TaskRecord.Cost, _Mapping]] = ..., conditions: _Optional[_Iterable[str]] = ..., unconditional_cost: _Optional[_Union[TaskRecord.Cost, _Mapping]] = ..., no_guarantee: _Optional[str] = ..., simulated: bool = ..., releases_exact_values: bool = ..., total_so_far: _Optional[float] = ..., public_data: bool = ..., targets: _Optional[_Iterable[str]] = ..., only_evaluates: bool = ...) -> None: ...

class PrivacyRecord(_message.Message):
    __slots__ = ("format_version", "tasks")
    FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    format_version: int
    tasks: _containers.RepeatedCompositeFieldContainer[TaskRecord]
    def __init__(self, format_version: _Optional[int] = ..., tasks: _Optional[_Iterable[_Union[TaskRecord, _Mapping]]] = ...) -> None: ...
