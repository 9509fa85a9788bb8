"""Just enough of Kafka's protocol to prepare and inspect a cluster without trusting any client under test.

Each request has one version here, unless a case needs two. A shape lists `name:type` or `name:type=default`.
"""

import re
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from io import BytesIO
from typing import Any

from .checks import PATIENCE_S

Message = dict[str, Any]

NUMBERS = {"i8": ">b", "i16": ">h", "i32": ">i", "i64": ">q"}
LENGTHS = {"str": "i16", "bytes": "i32"}
NO_TAGS = b"\0"


@dataclass(frozen=True)
class Api:
    key: int
    version: int
    request: str
    response: str
    flexible: bool = False


PRODUCE = Api(
    0,
    7,
    "transaction:str=null acks:i16=-1 timeout:i32=30000 topics:[name:str partitions:[index:i32 records:bytes]]",
    "topics:[name:str partitions:[index:i32 code:i16 offset:i64 append_time:i64 start:i64]] throttle:i32",
)
# From this version, a transaction's first batch adds the partition to it.
PRODUCE_ADDING = replace(
    PRODUCE,
    version=12,
    response="""topics:[name:str partitions:[index:i32 code:i16 offset:i64 append_time:i64 start:i64
    faults:[record:i32 message:str] message:str]] throttle:i32""",
    flexible=True,
)
FETCH = Api(
    1,
    11,
    """replica:i32=-1 wait:i32 min_bytes:i32 max_bytes:i32=50000000 isolation:i8 session:i32 session_epoch:i32=-1
    topics:[name:str partitions:[index:i32 epoch:i32=-1 offset:i64 start:i64=-1 max_bytes:i32=50000000]]
    forgotten:[name:str partitions:[i32]] rack:str""",
    """throttle:i32 code:i16 session:i32 topics:[name:str partitions:[index:i32 code:i16 end:i64 stable:i64 start:i64
    aborted:[producer:i64 offset:i64] replica:i32 records:bytes]]""",
)
LIST_OFFSETS = Api(
    2,
    5,
    "replica:i32=-1 isolation:i8 topics:[name:str partitions:[index:i32 epoch:i32=-1 time:i64=-1]]",
    "throttle:i32 topics:[name:str partitions:[index:i32 code:i16 time:i64 offset:i64 epoch:i32]]",
)
METADATA = Api(
    3,
    7,
    "topics:[str] create:i8",
    """throttle:i32 brokers:[id:i32 host:str port:i32 rack:str] cluster:str controller:i32 topics:[code:i16 name:str
    internal:i8 partitions:[code:i16 index:i32 leader:i32 epoch:i32 replicas:[i32] isr:[i32] offline:[i32]]]""",
)
OFFSET_COMMIT = Api(
    8,
    7,
    """group:str generation:i32=-1 member:str instance:str=null
    topics:[name:str partitions:[index:i32 offset:i64 epoch:i32=-1 metadata:str]]""",
    "throttle:i32 topics:[name:str partitions:[index:i32 code:i16]]",
)
OFFSET_FETCH = Api(
    9,
    5,
    "group:str topics:[name:str partitions:[i32]]",
    "throttle:i32 topics:[name:str partitions:[index:i32 offset:i64 epoch:i32 metadata:str code:i16]] code:i16",
)
STABLE_OFFSET_FETCH = replace(OFFSET_FETCH, version=7, request=f"{OFFSET_FETCH.request} stable:i8=1", flexible=True)
FIND_COORDINATOR = Api(10, 2, "key:str kind:i8", "throttle:i32 code:i16 message:str id:i32 host:str port:i32")
JOIN_GROUP = Api(
    11,
    5,
    """group:str session:i32=60000 rebalance:i32=60000 member:str instance:str=null kind:str=consumer
    protocols:[name:str metadata:bytes]""",
    """throttle:i32 code:i16 generation:i32 protocol:str leader:str member:str
    members:[member:str instance:str metadata:bytes]""",
)
HEARTBEAT = Api(12, 3, "group:str generation:i32 member:str instance:str=null", "throttle:i32 code:i16")
LEAVE_GROUP = Api(
    13,
    3,
    "group:str members:[member:str instance:str=null]",
    "throttle:i32 code:i16 members:[member:str instance:str code:i16]",
)
SYNC_GROUP = Api(
    14,
    3,
    "group:str generation:i32 member:str instance:str=null assignments:[member:str assignment:bytes]",
    "throttle:i32 code:i16 assignment:bytes",
)
DESCRIBE_GROUPS = Api(
    15,
    2,
    "groups:[str]",
    """throttle:i32 groups:[code:i16 group:str state:str kind:str protocol:str
    members:[member:str client:str host:str metadata:bytes assignment:bytes]]""",
)
CREATE_TOPICS = Api(
    19,
    4,
    """topics:[name:str partitions:i32=-1 replicas:i16=-1 assignments:[index:i32 brokers:[i32]]
    settings:[name:str value:str]] timeout:i32=30000 validate_only:i8""",
    "throttle:i32 topics:[name:str code:i16 message:str]",
)
DELETE_TOPICS = Api(20, 3, "topics:[str] timeout:i32=30000", "throttle:i32 topics:[name:str code:i16]")
DELETE_RECORDS = Api(
    21,
    1,
    "topics:[name:str partitions:[index:i32 offset:i64]] timeout:i32=30000",
    "throttle:i32 topics:[name:str partitions:[index:i32 start:i64 code:i16]]",
)
INIT_PRODUCER_ID = Api(
    22,
    4,
    "transaction:str=null timeout:i32=600000 producer:i64=-1 epoch:i16=-1",
    "throttle:i32 code:i16 producer:i64 epoch:i16",
    flexible=True,
)
EPOCH_END = Api(
    23,
    3,
    "replica:i32=-1 topics:[name:str partitions:[index:i32 epoch:i32=-1 asked:i32]]",
    "throttle:i32 topics:[name:str partitions:[code:i16 index:i32 epoch:i32 end:i64]]",
)
ADD_PARTITIONS = Api(
    24,
    2,
    "transaction:str producer:i64 epoch:i16 topics:[name:str partitions:[i32]]",
    "throttle:i32 topics:[name:str partitions:[index:i32 code:i16]]",
)
ADD_OFFSETS = Api(25, 2, "transaction:str producer:i64 epoch:i16 group:str", "throttle:i32 code:i16")
END_TRANSACTION = Api(26, 2, "transaction:str producer:i64 epoch:i16 commit:i8", "throttle:i32 code:i16")
# From this version, the producer gets its next epoch.
END_AND_BUMP = replace(
    END_TRANSACTION, version=5, response="throttle:i32 code:i16 producer:i64 epoch:i16", flexible=True
)
TRANSACTION_COMMIT = Api(
    28,
    3,
    """transaction:str group:str producer:i64 epoch:i16 generation:i32=-1 member:str instance:str=null
    topics:[name:str partitions:[index:i32 offset:i64 epoch:i32=-1 metadata:str]]""",
    OFFSET_COMMIT.response,
    flexible=True,
)
DESCRIBE_ACLS = Api(
    29,
    1,
    "kind:i8=1 name:str=null pattern:i8=1 principal:str=null host:str=null operation:i8=1 permission:i8=1",
    """throttle:i32 code:i16 message:str
    resources:[kind:i8 name:str pattern:i8 acls:[principal:str host:str operation:i8 permission:i8]]""",
)
DESCRIBE_CONFIGS = Api(
    32,
    2,
    "resources:[kind:i8=2 name:str keys:[str]=null] synonyms:i8",
    """throttle:i32 resources:[code:i16 message:str kind:i8 name:str
    settings:[name:str value:str read_only:i8 source:i8 sensitive:i8 synonyms:[name:str value:str source:i8]]]""",
)
CREATE_PARTITIONS = Api(
    37,
    1,
    "topics:[name:str count:i32 assignments:[brokers:[i32]]=null] timeout:i32=30000 validate_only:i8",
    "throttle:i32 topics:[name:str code:i16 message:str]",
)
DELETE_GROUPS = Api(42, 1, "groups:[str]", "throttle:i32 groups:[group:str code:i16]")
ELECT_LEADERS = Api(
    43,
    1,
    "kind:i8 topics:[name:str partitions:[i32]] timeout:i32=30000",
    "throttle:i32 code:i16 topics:[name:str partitions:[index:i32 code:i16 message:str]]",
)
CHANGE_CONFIGS = Api(
    44,
    0,
    "resources:[kind:i8=2 name:str settings:[name:str operation:i8 value:str]] validate_only:i8",
    "throttle:i32 resources:[code:i16 message:str kind:i8 name:str]",
)
OFFSET_DELETE = Api(
    47,
    0,
    "group:str topics:[name:str partitions:[index:i32]]",
    "code:i16 throttle:i32 topics:[name:str partitions:[index:i32 code:i16]]",
)
DESCRIBE_TRANSACTIONS = Api(
    65,
    0,
    "transactions:[str]",
    """throttle:i32 transactions:[code:i16 transaction:str state:str timeout:i32 began:i64 producer:i64 epoch:i16
    topics:[name:str partitions:[i32]]]""",
    flexible=True,
)


@dataclass(frozen=True)
class Array:
    element: "Shape"


@dataclass(frozen=True)
class Field:
    name: str
    shape: "Shape"
    default: object


Shape = str | Array | list[Field]


def parse(text: str) -> list[Field]:
    return parse_fields([*re.findall(r"\w+:|=[-\w]+|\w+|[][]", text), "]"])


def parse_fields(tokens: list[str]) -> list[Field]:
    fields = []
    while tokens[0].endswith(":"):
        name, shape = tokens.pop(0)[:-1], parse_shape(tokens)
        default: object = [] if isinstance(shape, Array) else {"str": "", "bytes": b""}.get(str(shape), 0)
        if tokens[0].startswith("="):
            text = tokens.pop(0)[1:]
            default = None if text == "null" else text if shape == "str" else int(text)
        fields.append(Field(name, shape, default))
    return fields


def parse_shape(tokens: list[str]) -> Shape:
    if (token := tokens.pop(0)) != "[":
        return token
    element = parse_fields(tokens) or parse_shape(tokens)
    tokens.pop(0)
    return Array(element)


def unsigned(number: int) -> bytes:
    data = bytearray()
    while number > 0x7F:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*data, number])


def read_unsigned(source: BytesIO) -> int:
    number = shift = 0
    while True:
        byte = source.read(1)[0]
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            return number


def skip_tags(source: BytesIO) -> None:
    for _ in range(read_unsigned(source)):
        read_unsigned(source)
        source.read(read_unsigned(source))


def encode(shape: Shape, value: Any, flexible: bool = False) -> bytes:
    def length(kind: str, count: int) -> bytes:
        count = -1 if value is None else count
        return unsigned(count + 1) if flexible else encode(kind, count)

    if isinstance(shape, list):
        if unknown := value.keys() - {field.name for field in shape}:
            raise KeyError(unknown)
        fields = b"".join(encode(field.shape, value.get(field.name, field.default), flexible) for field in shape)
        return fields + NO_TAGS if flexible else fields
    if isinstance(shape, Array):
        items = [encode(shape.element, item, flexible) for item in value or []]
        return length("i32", len(items)) + b"".join(items)
    if shape in NUMBERS:
        return struct.pack(NUMBERS[shape], value)
    data: bytes = value.encode() if isinstance(value, str) else value or b""
    return length(LENGTHS[shape], len(data)) + data


def decode(shape: Shape, source: BytesIO, flexible: bool = False) -> Any:
    def length(kind: str) -> int:
        return read_unsigned(source) - 1 if flexible else int(decode(kind, source))

    if isinstance(shape, list):
        fields = {field.name: decode(field.shape, source, flexible) for field in shape}
        if flexible:
            skip_tags(source)
        return fields
    if isinstance(shape, Array):
        return [decode(shape.element, source, flexible) for _ in range(length("i32"))]
    if shape in NUMBERS:
        return struct.unpack(NUMBERS[shape], source.read(struct.calcsize(NUMBERS[shape])))[0]
    if (size := length(LENGTHS[shape])) < 0:
        return None
    return source.read(size).decode() if shape == "str" else source.read(size)


def call(port: int, api: Api, request: Message, timeout_s: float = PATIENCE_S) -> Message:
    """One request on a connection of its own. Raises ConnectionError if the broker closes that instead of answering."""
    frame = struct.pack(">hhi", api.key, api.version, 7) + encode("str", "compat") + (NO_TAGS if api.flexible else b"")
    frame += encode(parse(api.request), request, api.flexible)
    with socket.create_connection(("127.0.0.1", port), timeout_s) as peer, peer.makefile("rb") as stream:
        peer.sendall(encode("bytes", frame))
        if len(header := stream.read(8)) < 8:
            raise ConnectionError("the broker closed the connection")
        body = BytesIO(stream.read(int.from_bytes(header[:4]) - 4))
    if api.flexible:
        skip_tags(body)
    response: Message = decode(parse(api.response), body, api.flexible)
    if body.read():
        raise ValueError(f"the response to {api.key} goes on after its last field")
    return response


def one(topic: str, **partition: object) -> Message:
    """A request about one partition, which is 0 unless `index` says otherwise."""
    return {"topics": [{"name": topic, "partitions": [partition]}]}


def only(response: Message) -> Message:
    """The answer to `one`."""
    partition: Message = response["topics"][0]["partitions"][0]
    return partition


def codes(part: object) -> Iterator[int]:
    if isinstance(part, dict):
        yield part.get("code", 0)
        part = list(part.values())
    if isinstance(part, list):
        for inner in part:
            yield from codes(inner)


def error(response: Message) -> int:
    """The outermost error code anywhere in a response, or 0."""
    return next(filter(None, codes(response)), 0)
