"""Record batches without compression, as docs/protocol.md lays them out."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

# The fields up to the checksum, and the fields that it covers.
_FRONT = struct.Struct(">qiiBI")
_COVERED = struct.Struct(">Hiqqqhii")
# The length field counts the bytes after this many.
_UNCOUNTED = 12
_CODEC_BITS = 7
# Set in the marker that ends a transaction, which takes an offset but is no record of the application's.
_CONTROL_BIT = 0x20


class BatchError(Exception):
    """A batch is damaged, or is compressed."""


@dataclass(frozen=True)
class Record:
    value: bytes | None
    timestamp_ms: int
    key: bytes | None = None
    headers: tuple[tuple[str, bytes | None], ...] = ()


def crc32c(data: bytes) -> int:
    """Bit by bit, which is slow. A real client would use a library."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def encode(records: Sequence[Record]) -> bytes:
    """One batch from a producer that is not idempotent."""
    if not records:
        raise ValueError("a batch needs at least one record")
    count, first = len(records), records[0].timestamp_ms
    latest = max(record.timestamp_ms for record in records)
    covered = bytearray(_COVERED.pack(0, count - 1, first, latest, -1, -1, -1, count))
    for index, record in enumerate(records):
        body = b"\0" + _varint(record.timestamp_ms - first) + _varint(index)
        body += _field(record.key) + _field(record.value) + _varint(len(record.headers))
        body += b"".join(_field(name.encode()) + _field(value) for name, value in record.headers)
        covered += _field(body)
    length = _FRONT.size - _UNCOUNTED + len(covered)
    return _FRONT.pack(0, length, -1, 2, crc32c(bytes(covered))) + covered


def decode(batches: bytes) -> Iterator[tuple[int, Record]]:
    """The records of batches that lie end to end, each with its offset."""
    for base_offset, covered in _split(batches):
        batch = _Reader(covered)
        attributes, _, first, *_, count = _COVERED.unpack(batch.take(_COVERED.size))
        if attributes & _CONTROL_BIT:
            continue
        if attributes & _CODEC_BITS:
            raise BatchError(f"the batch at offset {base_offset} is compressed, which this client cannot read")
        for _ in range(count):
            body = _Reader(batch.take(batch.varint()))
            body.take(1)
            timestamp, offset = first + body.varint(), base_offset + body.varint()
            key, value = body.field(), body.field()
            headers = tuple((body.take(body.varint()).decode(), body.field()) for _ in range(body.varint()))
            yield offset, Record(value, timestamp, key, headers)


def end_offset(batches: bytes) -> int:
    """The offset that follows the last of these batches, of which there must be one."""
    *_, (base_offset, covered) = _split(batches)
    _, last_offset_delta, *_ = _COVERED.unpack_from(covered)
    return int(base_offset + last_offset_delta + 1)


def _split(batches: bytes) -> Iterator[tuple[int, bytes]]:
    """Each batch's base offset, and the bytes that its checksum covers."""
    payload = _Reader(batches)
    while payload.position < len(batches):
        base_offset, length, _, version, checksum = _FRONT.unpack(payload.take(_FRONT.size))
        covered = payload.take(length + _UNCOUNTED - _FRONT.size)
        if version != 2 or crc32c(covered) != checksum:
            raise BatchError(f"the batch at offset {base_offset} is damaged")
        yield base_offset, covered


def _varint(number: int) -> bytes:
    rest, out = (number << 1) ^ (number >> 63), bytearray()
    while rest > 0x7F:
        out.append(rest & 0x7F | 0x80)
        rest >>= 7
    return bytes([*out, rest])


def _field(data: bytes | None) -> bytes:
    return _varint(-1) if data is None else _varint(len(data)) + data


@dataclass
class _Reader:
    data: bytes
    position: int = 0

    def take(self, count: int) -> bytes:
        if not 0 <= count <= len(self.data) - self.position:
            raise BatchError("a batch is cut short")
        self.position += count
        return self.data[self.position - count : self.position]

    def varint(self) -> int:
        number = 0
        for shift in range(0, 64, 7):
            [byte] = self.take(1)
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return (number >> 1) ^ -(number & 1)
        raise BatchError("a varint is too long")

    def field(self) -> bytes | None:
        length = self.varint()
        return None if length == -1 else self.take(length)
