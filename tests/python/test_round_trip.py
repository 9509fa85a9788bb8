"""The example client against a real broker, which shows that the schemas and docs/protocol.md are enough."""

import os
import socket
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

import record_batch
from millrace_client import BrokerError, Client
from record_batch import BatchError, Record

TARGET = Path(__file__).parents[2] / "target"
BINARY = os.environ.get("MILLRACE", TARGET / "debug/millrace")
NOW_MS = int(time.time() * 1000)
RECORDS = [
    Record(b"first", NOW_MS, key=b"k", headers=(("naïve", b"v"), ("null", None))),
    Record(None, NOW_MS - 5000, key=b""),
    Record(bytes(range(256)) * 300, NOW_MS + 1),
]


class RoundTrip(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            cls.address = placeholder.getsockname()
        data = cls.enterClassContext(tempfile.TemporaryDirectory(dir=TARGET))
        settings = [f"listeners=PLAINTEXT://127.0.0.1:{cls.address[1]}", "shards=2", "num.partitions=3"]
        command = [BINARY, "--log-level=warn", "serve", *(f"-X{setting}" for setting in settings)]
        broker = cls.enterClassContext(subprocess.Popen(command, cwd=data))
        cls.addClassCleanup(broker.kill)

        deadline = time.monotonic() + 60
        while True:
            try:
                socket.create_connection(cls.address).close()
                return
            except ConnectionRefusedError:
                if broker.poll() is not None or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def setUp(self):
        self.client = Client(self.address)
        self.addCleanup(self.client.close)

    def test_records_come_back_as_they_were_sent_from_every_partition(self):
        for index in range(3):
            self.assertEqual(self.client.produce("round-trip", index, RECORDS), 0)
            self.assertEqual(self.client.fetch("round-trip", index, 0), list(enumerate(RECORDS)))

    def test_a_fetch_can_start_inside_a_batch_and_finds_nothing_at_the_end(self):
        offsets = [self.client.produce("offsets", 0, RECORDS[:2]) for _ in range(2)]
        self.assertEqual(offsets, [0, 2])
        self.assertEqual(self.client.fetch("offsets", 0, 3), [(3, RECORDS[1])])
        self.assertEqual(self.client.fetch("offsets", 0, 4, wait_ms=0), [])

    def test_the_markers_of_transactions_are_passed_over(self):
        produce = [BINARY, "produce", "markers", "-p0", "--transactional-id=t", f"-b127.0.0.1:{self.address[1]}"]
        # Each producer waits until its predecessor's markers are written.
        for line in [b"a", b"b", b""]:
            subprocess.run(produce, input=line, check=True)
        self.assertEqual([(at, it.value) for at, it in self.client.fetch("markers", 0, 0)], [(0, b"a"), (2, b"b")])
        self.assertEqual(self.client.fetch("markers", 0, 3, wait_ms=0), [])

    def test_refusals_carry_the_documented_codes(self):
        self.client.produce("refusals", 0, RECORDS[:1])
        for code, request in [
            (1, lambda: self.client.fetch("refusals", 0, 99)),
            (3, lambda: self.client.fetch("absent", 0, 0)),
            (17, lambda: self.client.produce("no spaces", 0, RECORDS[:1])),
        ]:
            with self.assertRaises(BrokerError) as caught:
                request()
            self.assertEqual(caught.exception.code, code)


class Batches(unittest.TestCase):
    def test_damage_is_noticed(self):
        batch = record_batch.encode(RECORDS[:1])
        for damaged in [batch[:-1], batch[:-1] + b"\x55"]:
            with self.assertRaises(BatchError):
                list(record_batch.decode(damaged))
