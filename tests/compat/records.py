"""Records, and Kafka's batch format without compression."""

import struct
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from typing import Any

from .wire import read_unsigned, unsigned

# In the order of their numbers in a batch's attributes.
CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
HEADER = struct.Struct(">qiibIhiqqqhii")
# Bits of the attributes.
TRANSACTIONAL, CONTROL = 0x10, 0x20

Headers = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Record:
    """Two are equal if their content is, wherever and whenever they were written."""

    key: str | None
    value: str | None
    headers: Headers = ()
    timestamp: int = field(default_factory=lambda: int(time.time() * 1000), compare=False)
    partition: int = field(default=0, compare=False)
    offset: int = field(default=-1, compare=False)

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Record":
        headers = tuple((name, value) for name, value in fields["headers"])
        return Record(
            fields["key"], fields["value"], headers, fields["timestamp"], fields["partition"], fields["offset"]
        )


def numbered(prefix: str, count: int, padding: int = 0) -> list[Record]:
    """Distinct records that compress well, since some clients send a batch as it is if it does not shrink."""
    return [Record(f"{prefix}-{n}", f"{prefix} {n} ".ljust(padding, "~")) for n in range(count)]


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def crc_entry(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


CRC_TABLE = [crc_entry(byte) for byte in range(256)]


def varint(number: int) -> bytes:
    return unsigned(number << 1 ^ number >> 63)


def text(value: str | None) -> bytes:
    return varint(-1) if value is None else varint(len(value.encode())) + value.encode()


def encode_records(records: Sequence[Record]) -> bytes:
    data = b""
    for n, record in enumerate(records):
        body = b"\0" + varint(record.timestamp - records[0].timestamp) + varint(n)
        body += text(record.key) + text(record.value) + varint(len(record.headers))
        body += b"".join(text(name) + text(value) for name, value in record.headers)
        data += varint(len(body)) + body
    return data


def encode_batch(records: Sequence[Record], **overrides: int) -> bytes:
    """A valid batch, unless `overrides` replace fields of its header."""
    checked = {
        "attributes": 0,
        "last_delta": len(records) - 1,
        "first_time": records[0].timestamp,
        "max_time": max(record.timestamp for record in records),
        "producer": -1,
        "epoch": -1,
        "sequence": -1,
        "count": len(records),
    }
    tail = struct.pack(">hiqqqhii", *(overrides.get(name, value) for name, value in checked.items()))
    tail += encode_records(records)
    magic, crc = overrides.get("magic", 2), overrides.get("crc", crc32c(tail))
    return struct.pack(">qiibI", overrides.get("base", 0), len(tail) + 9, -1, magic, crc) + tail


def read_varint(source: BytesIO) -> int:
    number = read_unsigned(source)
    return number >> 1 ^ -(number & 1)


def read_text(source: BytesIO) -> str | None:
    return None if (length := read_varint(source)) < 0 else source.read(length).decode(errors="surrogateescape")


@dataclass(frozen=True)
class Batch:
    offset: int
    count: int
    attributes: int
    producer: int
    epoch: int
    first_time: int
    max_time: int
    body: bytes

    @property
    def codec(self) -> str:
        return CODECS[self.attributes & 7]

    @property
    def is_marker(self) -> bool:
        return bool(self.attributes & CONTROL)

    @property
    def size(self) -> int:
        return HEADER.size + len(self.body)

    def records(self) -> Iterator[Record]:
        if self.codec != "none":
            raise ValueError(f"the batch at {self.offset} is compressed with {self.codec}")
        source = BytesIO(self.body)
        for _ in range(self.count):
            _length, _attributes, age, delta = (read_varint(source) for _ in range(4))
            key, value = read_text(source), read_text(source)
            headers = tuple((read_text(source) or "", read_text(source) or "") for _ in range(read_varint(source)))
            yield Record(key, value, headers, self.first_time + age, offset=self.offset + delta)


def split_batches(data: bytes) -> Iterator[Batch]:
    while len(data) >= HEADER.size:
        offset, length, _, _, _, attributes, _, first_time, max_time, producer, epoch, _, count = HEADER.unpack_from(
            data
        )
        batch, data = data[: 12 + length], data[12 + length :]
        if len(batch) == 12 + length:
            yield Batch(offset, count, attributes, producer, epoch, first_time, max_time, batch[HEADER.size :])


def by_outcome(batches: Sequence[Batch]) -> dict[str, list[Record]]:
    """The records that are `committed` or in no transaction, `aborted`, and `open`, going by the markers alone."""
    found: dict[str, list[Record]] = {"committed": [], "aborted": [], "open": []}
    next_marker: dict[int, str] = {}
    for batch in reversed(batches):
        records = list(batch.records())
        if batch.is_marker:
            next_marker[batch.producer] = {"\0\0\0\0": "aborted", "\0\0\0\1": "committed"}[str(records[0].key)]
        else:
            outcome = next_marker.get(batch.producer, "open") if batch.attributes & TRANSACTIONAL else "committed"
            found[outcome][:0] = records
    return found
