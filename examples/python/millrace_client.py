"""A small blocking client of the native protocol, with one request in flight.

It needs the `flatbuffers` package, and the module that `examples/python/generate` writes.
"""

import math
import socket
import struct
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import flatbuffers
import millrace_generated as schema
from millrace_generated import ClientKind, PartitionIdT

import record_batch
from record_batch import Record

T = TypeVar("T")
Address = tuple[str, int]

_GREETING = struct.Struct("<4sHHHH")
_MAGIC = b"\x8dMRC"
_VERSION = 1
_ANY_SHARD = 0xFFFF
# A frame's header without its checksum.
_HEADER = struct.Struct("<IIQHH")
_CHECKSUM = struct.Struct("<I")

_UNKNOWN_TOPIC_OR_PARTITION = 3
_LEADER_NOT_AVAILABLE = 5
_RETRIABLE = frozenset({2, 3, 5, 6, 7, 19, 20, 41, 56, 74, 75, 78, 89, 100})
_FETCH_BYTES = 1 << 20


class BrokerError(Exception):
    def __init__(self, code: int, message: str | bytes | None, *, may_retry: bool = True) -> None:
        super().__init__(f"error {code}: {_text(message)}")
        self.code = code
        self.is_retriable = may_retry and code in _RETRIABLE


class _Table(Protocol):
    def Pack(self, builder: flatbuffers.Builder) -> object: ...


class Connection:
    def __init__(self, address: Address, shard: int, timeout_s: float) -> None:
        self._socket = socket.create_connection(address, timeout_s)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._request_id = 0
        try:
            self._socket.sendall(_GREETING.pack(_MAGIC, _VERSION, _VERSION, shard, 0))
            magic, oldest, newest, _, _ = _GREETING.unpack(self._read(_GREETING.size))
            if magic != _MAGIC or not oldest <= _VERSION <= newest:
                raise ConnectionError(f"{address} does not speak version {_VERSION} of Millrace's protocol")
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self._socket.close()

    def call(self, kind: int, request: _Table, payload: bytes = b"") -> tuple[bytes, bytes]:
        """Returns the body and the payload of the response."""
        builder = flatbuffers.Builder()
        builder.Finish(request.Pack(builder))
        body = bytes(builder.Output())
        self._request_id += 1
        header = _HEADER.pack(len(body), len(payload), self._request_id, kind, 0)
        self._socket.sendall(header + _CHECKSUM.pack(zlib.crc32(header + body)) + body + payload)

        header = self._read(_HEADER.size)
        body_bytes, payload_bytes, request_id, kind, _ = _HEADER.unpack(header)
        [checksum] = _CHECKSUM.unpack(self._read(_CHECKSUM.size))
        body = self._read(body_bytes)
        if checksum != zlib.crc32(header + body) or request_id != self._request_id:
            raise ConnectionError("the response is damaged, or answers another request")
        payload = self._read(payload_bytes)
        if kind == ClientKind.ErrorResponse:
            error = schema.ErrorResponseT.InitFromPackedBuf(body)
            raise BrokerError(error.code, error.message)
        return body, payload

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            piece = self._socket.recv(min(count - len(data), 1 << 16))
            if not piece:
                raise ConnectionError("the broker closed the connection")
            data += piece
        return bytes(data)


class Client:
    """Looks the leader up for every request, and retries what the brokers say is safe to retry."""

    def __init__(self, bootstrap: Address, timeout_s: float = 30) -> None:
        self._bootstrap = bootstrap
        self._timeout_s = timeout_s
        self._connections: dict[tuple[Address, int], Connection] = {}

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def produce(self, topic: str, index: int, records: Sequence[Record]) -> int:
        """Stores the records with acks=all, creating the topic if need be. Returns the first one's offset."""
        batch = record_batch.encode(records)

        def attempt() -> int:
            leader, partition = self._route(topic, index, create=True)
            entry = schema.ProducePartitionT(partition, len(batch))
            request = schema.ProduceRequestT(acks=-1, timeoutMs=int(self._timeout_s * 1000), partitions=[entry])
            body, _ = leader.call(ClientKind.ProduceRequest, request, batch)
            [result] = schema.ProduceResponseT.InitFromPackedBuf(body).partitions
            if result.code:
                # Without idempotence, repeating a batch that may be in the log could store it twice.
                raise BrokerError(result.code, result.message, may_retry=not result.maybeWritten)
            return result.baseOffset

        return self._retry(attempt)

    def fetch(self, topic: str, index: int, offset: int, wait_ms: int = 500) -> list[tuple[int, Record]]:
        """Returns the next records from `offset` on, each with its offset, or none after `wait_ms`.

        It reads as under read_uncommitted, so the records of open and aborted transactions are among them.
        """

        def attempt() -> bytes:
            leader, partition = self._route(topic, index, create=False)
            entry = schema.FetchPartitionT(partition, offset=offset, maxBytes=_FETCH_BYTES)
            request = schema.FetchRequestT(maxWaitMs=wait_ms, minBytes=1, maxBytes=_FETCH_BYTES, partitions=[entry])
            body, payload = leader.call(ClientKind.FetchRequest, request)
            [result] = schema.FetchResponseT.InitFromPackedBuf(body).partitions
            if result.code:
                raise BrokerError(result.code, f"cannot fetch {topic}-{index} from offset {offset}")
            return payload

        while batches := self._retry(attempt):
            if records := [(at, record) for at, record in record_batch.decode(batches) if at >= offset]:
                return records
            # They were only the markers of transactions.
            offset = record_batch.end_offset(batches)
        return []

    def _route(self, name: str, index: int, *, create: bool) -> tuple[Connection, PartitionIdT]:
        """The connection to the shard that leads a partition, and the partition's id."""
        request = schema.MetadataRequestT(topics=[name], createMissing=create)
        body, _ = self._connect(self._bootstrap, _ANY_SHARD).call(ClientKind.MetadataRequest, request)
        metadata = schema.MetadataResponseT.InitFromPackedBuf(body)
        if metadata.revision == 0:
            raise BrokerError(_LEADER_NOT_AVAILABLE, "the broker has not yet heard from a controller")
        for missing in metadata.missing or []:
            raise BrokerError(missing.code, missing.message, may_retry=missing.code != _UNKNOWN_TOPIC_OR_PARTITION)
        [topic] = metadata.topics
        state = next((state for state in topic.partitions if state.index == index), None)
        if state is None:
            raise BrokerError(_UNKNOWN_TOPIC_OR_PARTITION, f"{name} has no partition {index}", may_retry=False)
        leader = next((broker for broker in metadata.brokers or [] if broker.id == state.leader), None)
        if leader is None:
            raise BrokerError(_LEADER_NOT_AVAILABLE, f"{name}-{index} is offline")
        placement, endpoint = _required(state.placement), _required(leader.endpoint)
        shard = (placement.count + placement.count // math.lcm(placement.brokers, leader.shards)) % leader.shards
        return self._connect((_text(endpoint.host), endpoint.port), shard), PartitionIdT(topic.id, index)

    def _connect(self, address: Address, shard: int) -> Connection:
        if (address, shard) not in self._connections:
            self._connections[address, shard] = Connection(address, shard, self._timeout_s)
        return self._connections[address, shard]

    def _retry(self, attempt: Callable[[], T]) -> T:
        deadline = time.monotonic() + self._timeout_s
        while True:
            try:
                return attempt()
            except BrokerError as error:
                if not error.is_retriable or time.monotonic() > deadline:
                    raise
            except OSError:
                # A connection that failed may be in the middle of a frame.
                self.close()
                raise
            time.sleep(0.02)


def _required(table: T | None) -> T:
    if table is None:
        raise ConnectionError("the response lacks a required table")
    return table


def _text(string: str | bytes | None) -> str:
    """The generated code gives strings as bytes, although its types say otherwise."""
    return string.decode() if isinstance(string, bytes) else string or ""
