from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FromRank(_message.Message):
    __slots__ = ("auth_request", "auth_response", "hello", "peer_info", "heartbeat", "wait", "resumed", "stall_query", "rank_state", "departure", "next_view", "packet", "hold", "agent", "port_report", "watcher", "loop_started", "lease", "status_request", "report_request", "chunk", "last_will", "timings", "trace_request", "trace_part")
    AUTH_REQUEST_FIELD_NUMBER: _ClassVar[int]
    AUTH_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    PEER_INFO_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    STALL_QUERY_FIELD_NUMBER: _ClassVar[int]
    RANK_STATE_FIELD_NUMBER: _ClassVar[int]
    DEPARTURE_FIELD_NUMBER: _ClassVar[int]
    NEXT_VIEW_FIELD_NUMBER: _ClassVar[int]
    PACKET_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    PORT_REPORT_FIELD_NUMBER: _ClassVar[int]
    WATCHER_FIELD_NUMBER: _ClassVar[int]
    LOOP_STARTED_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    STATUS_REQUEST_FIELD_NUMBER: _ClassVar[int]
    REPORT_REQUEST_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    LAST_WILL_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    TRACE_REQUEST_FIELD_NUMBER: _ClassVar[int]
    TRACE_PART_FIELD_NUMBER: _ClassVar[int]
    auth_request: AuthRequest
    auth_response: AuthResponse
    hello: Hello
    peer_info: PeerInfo
    heartbeat: Nothing
    wait: Wait
    resumed: Nothing
    stall_query: StallQuery
    rank_state: RankState
    departure: Departure
    next_view: NextView
    packet: Packet
    hold: StoreHold
    agent: Agent
    port_report: PortReport
    watcher: Watcher
    loop_started: Loop
    lease: Lease
    status_request: StatusRequest
    report_request: ReportRequest
    chunk: bytes
    last_will: Departure
    timings: Timings
    trace_request: TraceRequest
    trace_part: TracePart
    def __init__(self, auth_request: _Optional[_Union[AuthRequest, _Mapping]] = ..., auth_response: _Optional[_Union[AuthResponse, _Mapping]] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., peer_info: _Optional[_Union[PeerInfo, _Mapping]] = ..., heartbeat: _Optional[_Union[Nothing, _Mapping]] = ..., wait: _Optional[_Union[Wait, _Mapping]] = ..., resumed: _Optional[_Union[Nothing, _Mapping]] = ..., stall_query: _Optional[_Union[StallQuery, _Mapping]] = ..., rank_state: _Optional[_Union[RankState, _Mapping]] = ..., departure: _Optional[_Union[Departure, _Mapping]] = ..., next_view: _Optional[_Union[NextView, _Mapping]] = ..., packet: _Optional[_Union[Packet, _Mapping]] = ..., hold: _Optional[_Union[StoreHold, _Mapping]] = ..., agent: _Optional[_Union[Agent, _Mapping]] = ..., port_report: _Optional[_Union[PortReport, _Mapping]] = ..., watcher: _Optional[_Union[Watcher, _Mapping]] = ..., loop_started: _Optional[_Union[Loop, _Mapping]] = ..., lease: _Optional[_Union[Lease, _Mapping]] = ..., status_request: _Optional[_Union[StatusRequest, _Mapping]] = ..., report_request: _Optional[_Union[ReportRequest, _Mapping]] = ..., chunk: _Optional[bytes] = ..., last_will: _Optional[_Union[Departure, _Mapping]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., trace_request: _Optional[_Union[TraceRequest, _Mapping]] = ..., trace_part: _Optional[_Union[TracePart, _Mapping]] = ...) -> None: ...

class ToRank(_message.Message):
    __slots__ = ("greeting", "refusal", "listen", "formed", "state_request", "stall_report", "departure", "next_view", "packet", "hold", "round_status", "port_query", "spares", "lease", "ping", "slot", "auth_challenge", "job_status", "chunk", "page_link", "will_is_stored", "warning", "trace_order", "trace_part")
    GREETING_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    LISTEN_FIELD_NUMBER: _ClassVar[int]
    FORMED_FIELD_NUMBER: _ClassVar[int]
    STATE_REQUEST_FIELD_NUMBER: _ClassVar[int]
    STALL_REPORT_FIELD_NUMBER: _ClassVar[int]
    DEPARTURE_FIELD_NUMBER: _ClassVar[int]
    NEXT_VIEW_FIELD_NUMBER: _ClassVar[int]
    PACKET_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    ROUND_STATUS_FIELD_NUMBER: _ClassVar[int]
    PORT_QUERY_FIELD_NUMBER: _ClassVar[int]
    SPARES_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    AUTH_CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    JOB_STATUS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    PAGE_LINK_FIELD_NUMBER: _ClassVar[int]
    WILL_IS_STORED_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    TRACE_ORDER_FIELD_NUMBER: _ClassVar[int]
    TRACE_PART_FIELD_NUMBER: _ClassVar[int]
    greeting: Greeting
    refusal: Refusal
    listen: Listen
    formed: Formed
    state_request: StateRequest
    stall_report: StallReport
    departure: Departure
    next_view: NextView
    packet: Packet
    hold: StoreHold
    round_status: RoundStatus
    port_query: int
    spares: int
    lease: Lease
    ping: Nothing
    slot: Slot
    auth_challenge: AuthChallenge
    job_status: JobStatus
    chunk: bytes
    page_link: str
    will_is_stored: Nothing
    warning: str
    trace_order: TraceOrder
    trace_part: TracePart
    def __init__(self, greeting: _Optional[_Union[Greeting, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., listen: _Optional[_Union[Listen, _Mapping]] = ..., formed: _Optional[_Union[Formed, _Mapping]] = ..., state_request: _Optional[_Union[StateRequest, _Mapping]] = ..., stall_report: _Optional[_Union[StallReport, _Mapping]] = ..., departure: _Optional[_Union[Departure, _Mapping]] = ..., next_view: _Optional[_Union[NextView, _Mapping]] = ..., packet: _Optional[_Union[Packet, _Mapping]] = ..., hold: _Optional[_Union[StoreHold, _Mapping]] = ..., round_status: _Optional[_Union[RoundStatus, _Mapping]] = ..., port_query: _Optional[int] = ..., spares: _Optional[int] = ..., lease: _Optional[_Union[Lease, _Mapping]] = ..., ping: _Optional[_Union[Nothing, _Mapping]] = ..., slot: _Optional[_Union[Slot, _Mapping]] = ..., auth_challenge: _Optional[_Union[AuthChallenge, _Mapping]] = ..., job_status: _Optional[_Union[JobStatus, _Mapping]] = ..., chunk: _Optional[bytes] = ..., page_link: _Optional[str] = ..., will_is_stored: _Optional[_Union[Nothing, _Mapping]] = ..., warning: _Optional[str] = ..., trace_order: _Optional[_Union[TraceOrder, _Mapping]] = ..., trace_part: _Optional[_Union[TracePart, _Mapping]] = ...) -> None: ...

class Nothing(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class AuthRequest(_message.Message):
    __slots__ = ("protocol", "version", "nonce", "proof_by_secret", "proof_by_ticket", "job_digest", "rank", "is_joining")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    PROOF_BY_SECRET_FIELD_NUMBER: _ClassVar[int]
    PROOF_BY_TICKET_FIELD_NUMBER: _ClassVar[int]
    JOB_DIGEST_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    IS_JOINING_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    version: str
    nonce: bytes
    proof_by_secret: bytes
    proof_by_ticket: bytes
    job_digest: int
    rank: int
    is_joining: bool
    def __init__(self, protocol: _Optional[int] = ..., version: _Optional[str] = ..., nonce: _Optional[bytes] = ..., proof_by_secret: _Optional[bytes] = ..., proof_by_ticket: _Optional[bytes] = ..., job_digest: _Optional[int] = ..., rank: _Optional[int] = ..., is_joining: bool = ...) -> None: ...

class AuthChallenge(_message.Message):
    __slots__ = ("nonce", "proof", "by_ticket", "greeting")
    NONCE_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    BY_TICKET_FIELD_NUMBER: _ClassVar[int]
    GREETING_FIELD_NUMBER: _ClassVar[int]
    nonce: bytes
    proof: bytes
    by_ticket: bool
    greeting: Greeting
    def __init__(self, nonce: _Optional[bytes] = ..., proof: _Optional[bytes] = ..., by_ticket: bool = ..., greeting: _Optional[_Union[Greeting, _Mapping]] = ...) -> None: ...

class AuthResponse(_message.Message):
    __slots__ = ("opening", "proof")
    OPENING_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    opening: bytes
    proof: bytes
    def __init__(self, opening: _Optional[bytes] = ..., proof: _Optional[bytes] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("user", "job", "rank", "world_size", "origin", "join_id", "host", "host_id", "pid", "process_age", "liveness_timeout", "max_message_size", "resume", "steps", "was_spare", "embedded", "is_named", "launch", "process", "asks_for_slot", "slot", "is_self_contained", "loop", "descent", "part", "is_from_init", "command", "is_from_run", "earlier_attempts")
    USER_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    JOIN_ID_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    HOST_ID_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    PROCESS_AGE_FIELD_NUMBER: _ClassVar[int]
    LIVENESS_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    WAS_SPARE_FIELD_NUMBER: _ClassVar[int]
    EMBEDDED_FIELD_NUMBER: _ClassVar[int]
    IS_NAMED_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    ASKS_FOR_SLOT_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    IS_SELF_CONTAINED_FIELD_NUMBER: _ClassVar[int]
    LOOP_FIELD_NUMBER: _ClassVar[int]
    DESCENT_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    IS_FROM_INIT_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    IS_FROM_RUN_FIELD_NUMBER: _ClassVar[int]
    EARLIER_ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    user: str
    job: str
    rank: int
    world_size: int
    origin: str
    join_id: int
    host: str
    host_id: int
    pid: int
    process_age: float
    liveness_timeout: float
    max_message_size: int
    resume: Resume
    steps: bool
    was_spare: bool
    embedded: bool
    is_named: bool
    launch: str
    process: int
    asks_for_slot: bool
    slot: Slot
    is_self_contained: bool
    loop: Loop
    descent: Descent
    part: str
    is_from_init: bool
    command: int
    is_from_run: bool
    earlier_attempts: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, user: _Optional[str] = ..., job: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., origin: _Optional[str] = ..., join_id: _Optional[int] = ..., host: _Optional[str] = ..., host_id: _Optional[int] = ..., pid: _Optional[int] = ..., process_age: _Optional[float] = ..., liveness_timeout: _Optional[float] = ..., max_message_size: _Optional[int] = ..., resume: _Optional[_Union[Resume, _Mapping]] = ..., steps: bool = ..., was_spare: bool = ..., embedded: bool = ..., is_named: bool = ..., launch: _Optional[str] = ..., process: _Optional[int] = ..., asks_for_slot: bool = ..., slot: _Optional[_Union[Slot, _Mapping]] = ..., is_self_contained: bool = ..., loop: _Optional[_Union[Loop, _Mapping]] = ..., descent: _Optional[_Union[Descent, _Mapping]] = ..., part: _Optional[str] = ..., is_from_init: bool = ..., command: _Optional[int] = ..., is_from_run: bool = ..., earlier_attempts: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Loop(_message.Message):
    __slots__ = ("total", "max_size")
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    MAX_SIZE_FIELD_NUMBER: _ClassVar[int]
    total: int
    max_size: int
    def __init__(self, total: _Optional[int] = ..., max_size: _Optional[int] = ...) -> None: ...

class Descent(_message.Message):
    __slots__ = ("family",)
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    family: int
    def __init__(self, family: _Optional[int] = ...) -> None: ...

class Slot(_message.Message):
    __slots__ = ("rank", "local_rank", "local_world_size")
    RANK_FIELD_NUMBER: _ClassVar[int]
    LOCAL_RANK_FIELD_NUMBER: _ClassVar[int]
    LOCAL_WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    rank: int
    local_rank: int
    local_world_size: int
    def __init__(self, rank: _Optional[int] = ..., local_rank: _Optional[int] = ..., local_world_size: _Optional[int] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("asked_at", "seconds", "reason")
    ASKED_AT_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    asked_at: float
    seconds: float
    reason: str
    def __init__(self, asked_at: _Optional[float] = ..., seconds: _Optional[float] = ..., reason: _Optional[str] = ...) -> None: ...

class Resume(_message.Message):
    __slots__ = ("attempt", "number", "peer_info", "view", "several_hosts", "epoch", "no_wait", "launch", "lease_left")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PEER_INFO_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    SEVERAL_HOSTS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NO_WAIT_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_FIELD_NUMBER: _ClassVar[int]
    LEASE_LEFT_FIELD_NUMBER: _ClassVar[int]
    attempt: bytes
    number: int
    peer_info: PeerInfo
    view: NextView
    several_hosts: bool
    epoch: int
    no_wait: bool
    launch: str
    lease_left: float
    def __init__(self, attempt: _Optional[bytes] = ..., number: _Optional[int] = ..., peer_info: _Optional[_Union[PeerInfo, _Mapping]] = ..., view: _Optional[_Union[NextView, _Mapping]] = ..., several_hosts: bool = ..., epoch: _Optional[int] = ..., no_wait: bool = ..., launch: _Optional[str] = ..., lease_left: _Optional[float] = ...) -> None: ...

class Greeting(_message.Message):
    __slots__ = ("max_message_size", "epoch")
    MAX_MESSAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    max_message_size: int
    epoch: int
    def __init__(self, max_message_size: _Optional[int] = ..., epoch: _Optional[int] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("reason", "ranks", "expelled", "dismissed", "is_temporary", "access", "start_anew")
    class Access(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NOT_IN_QUESTION: _ClassVar[Refusal.Access]
        WRONG_SECRET: _ClassVar[Refusal.Access]
        MASTER_HAS_NO_SECRET: _ClassVar[Refusal.Access]
    NOT_IN_QUESTION: Refusal.Access
    WRONG_SECRET: Refusal.Access
    MASTER_HAS_NO_SECRET: Refusal.Access
    REASON_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    EXPELLED_FIELD_NUMBER: _ClassVar[int]
    DISMISSED_FIELD_NUMBER: _ClassVar[int]
    IS_TEMPORARY_FIELD_NUMBER: _ClassVar[int]
    ACCESS_FIELD_NUMBER: _ClassVar[int]
    START_ANEW_FIELD_NUMBER: _ClassVar[int]
    reason: str
    ranks: _containers.RepeatedScalarFieldContainer[int]
    expelled: bool
    dismissed: bool
    is_temporary: bool
    access: Refusal.Access
    start_anew: bool
    def __init__(self, reason: _Optional[str] = ..., ranks: _Optional[_Iterable[int]] = ..., expelled: bool = ..., dismissed: bool = ..., is_temporary: bool = ..., access: _Optional[_Union[Refusal.Access, str]] = ..., start_anew: bool = ...) -> None: ...

class Listen(_message.Message):
    __slots__ = ("several_hosts", "as_spare")
    SEVERAL_HOSTS_FIELD_NUMBER: _ClassVar[int]
    AS_SPARE_FIELD_NUMBER: _ClassVar[int]
    several_hosts: bool
    as_spare: bool
    def __init__(self, several_hosts: bool = ..., as_spare: bool = ...) -> None: ...

class PeerInfo(_message.Message):
    __slots__ = ("rank", "host", "host_id", "pid", "addresses", "port", "local_name", "cores", "accepts_tls", "behind_proxy")
    RANK_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    HOST_ID_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    LOCAL_NAME_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    ACCEPTS_TLS_FIELD_NUMBER: _ClassVar[int]
    BEHIND_PROXY_FIELD_NUMBER: _ClassVar[int]
    rank: int
    host: str
    host_id: int
    pid: int
    addresses: _containers.RepeatedScalarFieldContainer[str]
    port: int
    local_name: str
    cores: bytes
    accepts_tls: bool
    behind_proxy: bool
    def __init__(self, rank: _Optional[int] = ..., host: _Optional[str] = ..., host_id: _Optional[int] = ..., pid: _Optional[int] = ..., addresses: _Optional[_Iterable[str]] = ..., port: _Optional[int] = ..., local_name: _Optional[str] = ..., cores: _Optional[bytes] = ..., accepts_tls: bool = ..., behind_proxy: bool = ...) -> None: ...

class PortReport(_message.Message):
    __slots__ = ("rank", "open", "refused")
    RANK_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    rank: int
    open: bool
    refused: bool
    def __init__(self, rank: _Optional[int] = ..., open: bool = ..., refused: bool = ...) -> None: ...

class Formed(_message.Message):
    __slots__ = ("attempt", "number", "secret", "rank", "max_message_size", "peers", "view", "launch", "slot", "follows_a_loss")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_A_LOSS_FIELD_NUMBER: _ClassVar[int]
    attempt: bytes
    number: int
    secret: bytes
    rank: int
    max_message_size: int
    peers: _containers.RepeatedCompositeFieldContainer[PeerInfo]
    view: NextView
    launch: str
    slot: Slot
    follows_a_loss: bool
    def __init__(self, attempt: _Optional[bytes] = ..., number: _Optional[int] = ..., secret: _Optional[bytes] = ..., rank: _Optional[int] = ..., max_message_size: _Optional[int] = ..., peers: _Optional[_Iterable[_Union[PeerInfo, _Mapping]]] = ..., view: _Optional[_Union[NextView, _Mapping]] = ..., launch: _Optional[str] = ..., slot: _Optional[_Union[Slot, _Mapping]] = ..., follows_a_loss: bool = ...) -> None: ...

class Ranks(_message.Message):
    __slots__ = ("bounds",)
    BOUNDS_FIELD_NUMBER: _ClassVar[int]
    bounds: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, bounds: _Optional[_Iterable[int]] = ...) -> None: ...

class Wait(_message.Message):
    __slots__ = ("group", "members", "sequence", "number", "parties", "call", "site", "closed_peer", "peer_is_gone", "blocks_rank", "entered", "changes_view", "seconds", "others", "to_peer", "is_confirmed", "regrouping", "counterparts", "is_unsure")
    class EnteredEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    GROUP_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PARTIES_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    CLOSED_PEER_FIELD_NUMBER: _ClassVar[int]
    PEER_IS_GONE_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_RANK_FIELD_NUMBER: _ClassVar[int]
    ENTERED_FIELD_NUMBER: _ClassVar[int]
    CHANGES_VIEW_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    TO_PEER_FIELD_NUMBER: _ClassVar[int]
    IS_CONFIRMED_FIELD_NUMBER: _ClassVar[int]
    REGROUPING_FIELD_NUMBER: _ClassVar[int]
    COUNTERPARTS_FIELD_NUMBER: _ClassVar[int]
    IS_UNSURE_FIELD_NUMBER: _ClassVar[int]
    group: int
    members: Ranks
    sequence: int
    number: int
    parties: Ranks
    call: str
    site: str
    closed_peer: int
    peer_is_gone: bool
    blocks_rank: bool
    entered: _containers.ScalarMap[int, int]
    changes_view: bool
    seconds: float
    others: _containers.RepeatedCompositeFieldContainer[Wait]
    to_peer: bool
    is_confirmed: bool
    regrouping: Regrouping
    counterparts: _containers.RepeatedCompositeFieldContainer[Counterpart]
    is_unsure: bool
    def __init__(self, group: _Optional[int] = ..., members: _Optional[_Union[Ranks, _Mapping]] = ..., sequence: _Optional[int] = ..., number: _Optional[int] = ..., parties: _Optional[_Union[Ranks, _Mapping]] = ..., call: _Optional[str] = ..., site: _Optional[str] = ..., closed_peer: _Optional[int] = ..., peer_is_gone: bool = ..., blocks_rank: bool = ..., entered: _Optional[_Mapping[int, int]] = ..., changes_view: bool = ..., seconds: _Optional[float] = ..., others: _Optional[_Iterable[_Union[Wait, _Mapping]]] = ..., to_peer: bool = ..., is_confirmed: bool = ..., regrouping: _Optional[_Union[Regrouping, _Mapping]] = ..., counterparts: _Optional[_Iterable[_Union[Counterpart, _Mapping]]] = ..., is_unsure: bool = ...) -> None: ...

class Counterpart(_message.Message):
    __slots__ = ("peer", "channel", "count")
    PEER_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    peer: int
    channel: int
    count: int
    def __init__(self, peer: _Optional[int] = ..., channel: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...

class Regrouping(_message.Message):
    __slots__ = ("step", "needs_founder", "failed", "at_least", "at_most", "lacks_peers", "tasks", "loop", "is_leaving", "mismatch", "timeout")
    STEP_FIELD_NUMBER: _ClassVar[int]
    NEEDS_FOUNDER_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    AT_LEAST_FIELD_NUMBER: _ClassVar[int]
    AT_MOST_FIELD_NUMBER: _ClassVar[int]
    LACKS_PEERS_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    LOOP_FIELD_NUMBER: _ClassVar[int]
    IS_LEAVING_FIELD_NUMBER: _ClassVar[int]
    MISMATCH_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    step: int
    needs_founder: bool
    failed: bool
    at_least: int
    at_most: int
    lacks_peers: bool
    tasks: int
    loop: int
    is_leaving: bool
    mismatch: str
    timeout: float
    def __init__(self, step: _Optional[int] = ..., needs_founder: bool = ..., failed: bool = ..., at_least: _Optional[int] = ..., at_most: _Optional[int] = ..., lacks_peers: bool = ..., tasks: _Optional[int] = ..., loop: _Optional[int] = ..., is_leaving: bool = ..., mismatch: _Optional[str] = ..., timeout: _Optional[float] = ...) -> None: ...

class StallQuery(_message.Message):
    __slots__ = ("final", "sequence")
    FINAL_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    final: bool
    sequence: int
    def __init__(self, final: bool = ..., sequence: _Optional[int] = ...) -> None: ...

class StateRequest(_message.Message):
    __slots__ = ("sequence", "with_recorded", "thorough")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    WITH_RECORDED_FIELD_NUMBER: _ClassVar[int]
    THOROUGH_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    with_recorded: bool
    thorough: bool
    def __init__(self, sequence: _Optional[int] = ..., with_recorded: bool = ..., thorough: bool = ...) -> None: ...

class RankState(_message.Message):
    __slots__ = ("sequence", "entered", "last_call", "stack", "transports", "own_frames", "handling", "wait", "recorded", "step", "activity", "messages", "is_torchs_rank", "is_starved")
    class MessagesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    ENTERED_FIELD_NUMBER: _ClassVar[int]
    LAST_CALL_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    TRANSPORTS_FIELD_NUMBER: _ClassVar[int]
    OWN_FRAMES_FIELD_NUMBER: _ClassVar[int]
    HANDLING_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    RECORDED_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    IS_TORCHS_RANK_FIELD_NUMBER: _ClassVar[int]
    IS_STARVED_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    entered: int
    last_call: str
    stack: _containers.RepeatedScalarFieldContainer[str]
    transports: _containers.RepeatedScalarFieldContainer[str]
    own_frames: _containers.RepeatedScalarFieldContainer[str]
    handling: str
    wait: Wait
    recorded: _containers.RepeatedCompositeFieldContainer[Recorded]
    step: int
    activity: str
    messages: _containers.ScalarMap[int, int]
    is_torchs_rank: bool
    is_starved: bool
    def __init__(self, sequence: _Optional[int] = ..., entered: _Optional[int] = ..., last_call: _Optional[str] = ..., stack: _Optional[_Iterable[str]] = ..., transports: _Optional[_Iterable[str]] = ..., own_frames: _Optional[_Iterable[str]] = ..., handling: _Optional[str] = ..., wait: _Optional[_Union[Wait, _Mapping]] = ..., recorded: _Optional[_Iterable[_Union[Recorded, _Mapping]]] = ..., step: _Optional[int] = ..., activity: _Optional[str] = ..., messages: _Optional[_Mapping[int, int]] = ..., is_torchs_rank: bool = ..., is_starved: bool = ...) -> None: ...

class StallReport(_message.Message):
    __slots__ = ("text", "missing", "final", "sequence", "is_explained")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    FINAL_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    IS_EXPLAINED_FIELD_NUMBER: _ClassVar[int]
    text: str
    missing: _containers.RepeatedScalarFieldContainer[int]
    final: bool
    sequence: int
    is_explained: bool
    def __init__(self, text: _Optional[str] = ..., missing: _Optional[_Iterable[int]] = ..., final: bool = ..., sequence: _Optional[int] = ..., is_explained: bool = ...) -> None: ...

class Departure(_message.Message):
    __slots__ = ("rank", "group", "completed", "kind", "blamed", "cause", "secondary", "next_step", "moves_on", "loops")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FINISHED: _ClassVar[Departure.Kind]
        FAILED: _ClassVar[Departure.Kind]
        LOST: _ClassVar[Departure.Kind]
        TIMED_OUT: _ClassVar[Departure.Kind]
        DEADLOCKED: _ClassVar[Departure.Kind]
        DISCONNECTED: _ClassVar[Departure.Kind]
        DIED: _ClassVar[Departure.Kind]
        STOPPED: _ClassVar[Departure.Kind]
    FINISHED: Departure.Kind
    FAILED: Departure.Kind
    LOST: Departure.Kind
    TIMED_OUT: Departure.Kind
    DEADLOCKED: Departure.Kind
    DISCONNECTED: Departure.Kind
    DIED: Departure.Kind
    STOPPED: Departure.Kind
    class CompletedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    RANK_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    COMPLETED_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    BLAMED_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    SECONDARY_FIELD_NUMBER: _ClassVar[int]
    NEXT_STEP_FIELD_NUMBER: _ClassVar[int]
    MOVES_ON_FIELD_NUMBER: _ClassVar[int]
    LOOPS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    group: int
    completed: _containers.ScalarMap[int, int]
    kind: Departure.Kind
    blamed: _containers.RepeatedScalarFieldContainer[int]
    cause: str
    secondary: bool
    next_step: int
    moves_on: bool
    loops: int
    def __init__(self, rank: _Optional[int] = ..., group: _Optional[int] = ..., completed: _Optional[_Mapping[int, int]] = ..., kind: _Optional[_Union[Departure.Kind, str]] = ..., blamed: _Optional[_Iterable[int]] = ..., cause: _Optional[str] = ..., secondary: bool = ..., next_step: _Optional[int] = ..., moves_on: bool = ..., loops: _Optional[int] = ...) -> None: ...

class NextView(_message.Message):
    __slots__ = ("group", "survivors", "lost", "id", "number", "term", "next_member_id", "earlier", "ended", "is_contested", "is_elastic", "newcomers", "step", "retries", "mismatch", "peers", "tasks")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SURVIVORS_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    NEXT_MEMBER_ID_FIELD_NUMBER: _ClassVar[int]
    EARLIER_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    IS_CONTESTED_FIELD_NUMBER: _ClassVar[int]
    IS_ELASTIC_FIELD_NUMBER: _ClassVar[int]
    NEWCOMERS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    RETRIES_FIELD_NUMBER: _ClassVar[int]
    MISMATCH_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    group: int
    survivors: Ranks
    lost: Ranks
    id: int
    number: int
    term: int
    next_member_id: int
    earlier: _containers.RepeatedCompositeFieldContainer[Ranks]
    ended: Ranks
    is_contested: bool
    is_elastic: bool
    newcomers: _containers.RepeatedCompositeFieldContainer[PeerInfo]
    step: int
    retries: int
    mismatch: str
    peers: _containers.RepeatedCompositeFieldContainer[PeerInfo]
    tasks: int
    def __init__(self, group: _Optional[int] = ..., survivors: _Optional[_Union[Ranks, _Mapping]] = ..., lost: _Optional[_Union[Ranks, _Mapping]] = ..., id: _Optional[int] = ..., number: _Optional[int] = ..., term: _Optional[int] = ..., next_member_id: _Optional[int] = ..., earlier: _Optional[_Iterable[_Union[Ranks, _Mapping]]] = ..., ended: _Optional[_Union[Ranks, _Mapping]] = ..., is_contested: bool = ..., is_elastic: bool = ..., newcomers: _Optional[_Iterable[_Union[PeerInfo, _Mapping]]] = ..., step: _Optional[int] = ..., retries: _Optional[int] = ..., mismatch: _Optional[str] = ..., peers: _Optional[_Iterable[_Union[PeerInfo, _Mapping]]] = ..., tasks: _Optional[int] = ...) -> None: ...

class Packet(_message.Message):
    __slots__ = ("peer", "payload")
    PEER_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    peer: int
    payload: bytes
    def __init__(self, peer: _Optional[int] = ..., payload: _Optional[bytes] = ...) -> None: ...

class Watcher(_message.Message):
    __slots__ = ("hello", "stall_warning")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    STALL_WARNING_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    stall_warning: float
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., stall_warning: _Optional[float] = ...) -> None: ...

class Recorded(_message.Message):
    __slots__ = ("sequence", "group", "entered", "calls", "first_pending")
    class Call(_message.Message):
        __slots__ = ("number", "verb", "tensors")
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        VERB_FIELD_NUMBER: _ClassVar[int]
        TENSORS_FIELD_NUMBER: _ClassVar[int]
        number: int
        verb: str
        tensors: str
        def __init__(self, number: _Optional[int] = ..., verb: _Optional[str] = ..., tensors: _Optional[str] = ...) -> None: ...
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    ENTERED_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    FIRST_PENDING_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    group: str
    entered: int
    calls: _containers.RepeatedCompositeFieldContainer[Recorded.Call]
    first_pending: int
    def __init__(self, sequence: _Optional[int] = ..., group: _Optional[str] = ..., entered: _Optional[int] = ..., calls: _Optional[_Iterable[_Union[Recorded.Call, _Mapping]]] = ..., first_pending: _Optional[int] = ...) -> None: ...

class Timings(_message.Message):
    __slots__ = ("seconds", "waited", "calls", "age", "locations", "on_gpu")
    class Location(_message.Message):
        __slots__ = ("frame", "library", "seconds")
        FRAME_FIELD_NUMBER: _ClassVar[int]
        LIBRARY_FIELD_NUMBER: _ClassVar[int]
        SECONDS_FIELD_NUMBER: _ClassVar[int]
        frame: str
        library: str
        seconds: float
        def __init__(self, frame: _Optional[str] = ..., library: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAITED_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    LOCATIONS_FIELD_NUMBER: _ClassVar[int]
    ON_GPU_FIELD_NUMBER: _ClassVar[int]
    seconds: _containers.RepeatedScalarFieldContainer[float]
    waited: _containers.RepeatedScalarFieldContainer[float]
    calls: _containers.RepeatedScalarFieldContainer[int]
    age: float
    locations: _containers.RepeatedCompositeFieldContainer[Timings.Location]
    on_gpu: bool
    def __init__(self, seconds: _Optional[_Iterable[float]] = ..., waited: _Optional[_Iterable[float]] = ..., calls: _Optional[_Iterable[int]] = ..., age: _Optional[float] = ..., locations: _Optional[_Iterable[_Union[Timings.Location, _Mapping]]] = ..., on_gpu: bool = ...) -> None: ...

class TraceRequest(_message.Message):
    __slots__ = ("id", "seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: int
    seconds: float
    def __init__(self, id: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class TraceOrder(_message.Message):
    __slots__ = ("kind", "seconds", "most_calls")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        READ_CLOCK: _ClassVar[TraceOrder.Kind]
        START: _ClassVar[TraceOrder.Kind]
        STOP: _ClassVar[TraceOrder.Kind]
    READ_CLOCK: TraceOrder.Kind
    START: TraceOrder.Kind
    STOP: TraceOrder.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    MOST_CALLS_FIELD_NUMBER: _ClassVar[int]
    kind: TraceOrder.Kind
    seconds: float
    most_calls: int
    def __init__(self, kind: _Optional[_Union[TraceOrder.Kind, str]] = ..., seconds: _Optional[float] = ..., most_calls: _Optional[int] = ...) -> None: ...

class TracePart(_message.Message):
    __slots__ = ("calls", "clock", "note", "is_last", "rank", "process", "offset")
    class Call(_message.Message):
        __slots__ = ("name", "group", "number", "start", "end", "is_unfinished")
        NAME_FIELD_NUMBER: _ClassVar[int]
        GROUP_FIELD_NUMBER: _ClassVar[int]
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        START_FIELD_NUMBER: _ClassVar[int]
        END_FIELD_NUMBER: _ClassVar[int]
        IS_UNFINISHED_FIELD_NUMBER: _ClassVar[int]
        name: str
        group: str
        number: int
        start: float
        end: float
        is_unfinished: bool
        def __init__(self, name: _Optional[str] = ..., group: _Optional[str] = ..., number: _Optional[int] = ..., start: _Optional[float] = ..., end: _Optional[float] = ..., is_unfinished: bool = ...) -> None: ...
    class Offset(_message.Message):
        __slots__ = ("at", "offset", "error")
        AT_FIELD_NUMBER: _ClassVar[int]
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        at: float
        offset: float
        error: float
        def __init__(self, at: _Optional[float] = ..., offset: _Optional[float] = ..., error: _Optional[float] = ...) -> None: ...
    CALLS_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    IS_LAST_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[TracePart.Call]
    clock: float
    note: str
    is_last: bool
    rank: int
    process: str
    offset: TracePart.Offset
    def __init__(self, calls: _Optional[_Iterable[_Union[TracePart.Call, _Mapping]]] = ..., clock: _Optional[float] = ..., note: _Optional[str] = ..., is_last: bool = ..., rank: _Optional[int] = ..., process: _Optional[str] = ..., offset: _Optional[_Union[TracePart.Offset, _Mapping]] = ...) -> None: ...

class StoreHold(_message.Message):
    __slots__ = ("name", "epoch", "quota")
    NAME_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    QUOTA_FIELD_NUMBER: _ClassVar[int]
    name: str
    epoch: int
    quota: int
    def __init__(self, name: _Optional[str] = ..., epoch: _Optional[int] = ..., quota: _Optional[int] = ...) -> None: ...

class StoreRequest(_message.Message):
    __slots__ = ("name", "epoch", "client", "sequence", "verb", "keys", "values", "amount", "seconds")
    class Verb(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        GET: _ClassVar[StoreRequest.Verb]
        WAIT: _ClassVar[StoreRequest.Verb]
        CHECK: _ClassVar[StoreRequest.Verb]
        LIST: _ClassVar[StoreRequest.Verb]
        SET: _ClassVar[StoreRequest.Verb]
        APPEND: _ClassVar[StoreRequest.Verb]
        ADD: _ClassVar[StoreRequest.Verb]
        COMPARE_SET: _ClassVar[StoreRequest.Verb]
        DELETE: _ClassVar[StoreRequest.Verb]
        QUEUE_PUSH: _ClassVar[StoreRequest.Verb]
        QUEUE_POP: _ClassVar[StoreRequest.Verb]
        QUEUE_LEN: _ClassVar[StoreRequest.Verb]
        QUEUE_WAIT: _ClassVar[StoreRequest.Verb]
    GET: StoreRequest.Verb
    WAIT: StoreRequest.Verb
    CHECK: StoreRequest.Verb
    LIST: StoreRequest.Verb
    SET: StoreRequest.Verb
    APPEND: StoreRequest.Verb
    ADD: StoreRequest.Verb
    COMPARE_SET: StoreRequest.Verb
    DELETE: StoreRequest.Verb
    QUEUE_PUSH: StoreRequest.Verb
    QUEUE_POP: StoreRequest.Verb
    QUEUE_LEN: StoreRequest.Verb
    QUEUE_WAIT: StoreRequest.Verb
    NAME_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    VERB_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    AMOUNT_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    epoch: int
    client: int
    sequence: int
    verb: StoreRequest.Verb
    keys: _containers.RepeatedScalarFieldContainer[str]
    values: _containers.RepeatedScalarFieldContainer[bytes]
    amount: int
    seconds: float
    def __init__(self, name: _Optional[str] = ..., epoch: _Optional[int] = ..., client: _Optional[int] = ..., sequence: _Optional[int] = ..., verb: _Optional[_Union[StoreRequest.Verb, str]] = ..., keys: _Optional[_Iterable[str]] = ..., values: _Optional[_Iterable[bytes]] = ..., amount: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class StoreReply(_message.Message):
    __slots__ = ("values", "missing", "error", "lost")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[bytes]
    missing: _containers.RepeatedScalarFieldContainer[str]
    error: str
    lost: bool
    def __init__(self, values: _Optional[_Iterable[bytes]] = ..., missing: _Optional[_Iterable[str]] = ..., error: _Optional[str] = ..., lost: bool = ...) -> None: ...

class Agent(_message.Message):
    __slots__ = ("run", "node", "min_nodes", "max_nodes", "last_call", "host", "port", "round", "waiting", "closed", "user")
    RUN_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    MIN_NODES_FIELD_NUMBER: _ClassVar[int]
    MAX_NODES_FIELD_NUMBER: _ClassVar[int]
    LAST_CALL_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    run: str
    node: int
    min_nodes: int
    max_nodes: int
    last_call: float
    host: str
    port: int
    round: Round
    waiting: bool
    closed: bool
    user: str
    def __init__(self, run: _Optional[str] = ..., node: _Optional[int] = ..., min_nodes: _Optional[int] = ..., max_nodes: _Optional[int] = ..., last_call: _Optional[float] = ..., host: _Optional[str] = ..., port: _Optional[int] = ..., round: _Optional[_Union[Round, _Mapping]] = ..., waiting: bool = ..., closed: bool = ..., user: _Optional[str] = ...) -> None: ...

class Round(_message.Message):
    __slots__ = ("id", "rank", "size", "host", "port", "number")
    ID_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    id: int
    rank: int
    size: int
    host: str
    port: int
    number: int
    def __init__(self, id: _Optional[int] = ..., rank: _Optional[int] = ..., size: _Optional[int] = ..., host: _Optional[str] = ..., port: _Optional[int] = ..., number: _Optional[int] = ...) -> None: ...

class RoundStatus(_message.Message):
    __slots__ = ("round", "changes", "closed", "reason")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    round: Round
    changes: int
    closed: bool
    reason: str
    def __init__(self, round: _Optional[_Union[Round, _Mapping]] = ..., changes: _Optional[int] = ..., closed: bool = ..., reason: _Optional[str] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ("stacks",)
    STACKS_FIELD_NUMBER: _ClassVar[int]
    stacks: bool
    def __init__(self, stacks: bool = ...) -> None: ...

class ReportRequest(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: str
    def __init__(self, job: _Optional[str] = ...) -> None: ...

class JobStatus(_message.Message):
    __slots__ = ("job", "stage", "world_size", "conclusions", "ranks", "continued", "elastic", "owner", "id", "waiting")
    JOB_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    CONCLUSIONS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    CONTINUED_FIELD_NUMBER: _ClassVar[int]
    ELASTIC_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    job: str
    stage: str
    world_size: int
    conclusions: _containers.RepeatedScalarFieldContainer[str]
    ranks: _containers.RepeatedCompositeFieldContainer[RankStatus]
    continued: bool
    elastic: ElasticStatus
    owner: str
    id: int
    waiting: WaitingStatus
    def __init__(self, job: _Optional[str] = ..., stage: _Optional[str] = ..., world_size: _Optional[int] = ..., conclusions: _Optional[_Iterable[str]] = ..., ranks: _Optional[_Iterable[_Union[RankStatus, _Mapping]]] = ..., continued: bool = ..., elastic: _Optional[_Union[ElasticStatus, _Mapping]] = ..., owner: _Optional[str] = ..., id: _Optional[int] = ..., waiting: _Optional[_Union[WaitingStatus, _Mapping]] = ...) -> None: ...

class WaitingStatus(_message.Message):
    __slots__ = ("seconds", "share", "straggler", "cost", "location")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    STRAGGLER_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    share: float
    straggler: int
    cost: float
    location: str
    def __init__(self, seconds: _Optional[float] = ..., share: _Optional[float] = ..., straggler: _Optional[int] = ..., cost: _Optional[float] = ..., location: _Optional[str] = ...) -> None: ...

class ElasticStatus(_message.Message):
    __slots__ = ("view", "step", "spares", "changes")
    VIEW_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SPARES_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    view: int
    step: int
    spares: int
    changes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, view: _Optional[int] = ..., step: _Optional[int] = ..., spares: _Optional[int] = ..., changes: _Optional[_Iterable[str]] = ...) -> None: ...

class RankStatus(_message.Message):
    __slots__ = ("rank", "host", "pid", "state", "call", "stack", "transports", "late_by", "awaited")
    RANK_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    TRANSPORTS_FIELD_NUMBER: _ClassVar[int]
    LATE_BY_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    rank: int
    host: str
    pid: int
    state: str
    call: str
    stack: _containers.RepeatedScalarFieldContainer[str]
    transports: _containers.RepeatedScalarFieldContainer[str]
    late_by: float
    awaited: bool
    def __init__(self, rank: _Optional[int] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., state: _Optional[str] = ..., call: _Optional[str] = ..., stack: _Optional[_Iterable[str]] = ..., transports: _Optional[_Iterable[str]] = ..., late_by: _Optional[float] = ..., awaited: bool = ...) -> None: ...
