"""Real Apache Kafka: one KRaft process on loopback, shared by the xdist group "kafka"."""

import asyncio
import atexit
import functools
import shutil
import subprocess
import tempfile
import uuid
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest
import trustme
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import KafkaError
from cryptography.hazmat.primitives import serialization

from tests.support.programs import TOOLS, free_port, need
from tests.support.waiting import eventually

USERNAME, PASSWORD = "accounts", "kafka-pass-7f3a"
PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
JAVA_OPTIONS = ("-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")
LOGIN = "org.apache.kafka.common.security"


class Kafka:
    def __init__(self):
        self._java = need("java")
        if not (TOOLS / "kafka" / "installed").exists():
            pytest.skip("Kafka is not installed; run .ci/install.d/signer.sh")
        self._folder = Path(tempfile.mkdtemp(prefix="ce-gateway-kafka-"))
        self._process = None
        atexit.register(self._remove)
        self.ports = {name: free_port() for name in (*PROTOCOLS, "CONTROLLER")}
        self.address = f"127.0.0.1:{self.ports['PLAINTEXT']}"
        self.url = f"kafka://{self.address}"
        self.ca_file = self._folder / "ca.pem"
        self._file = self._folder / "server.properties"
        self._file.write_text("".join(f"{k}={v}\n" for k, v in self._properties().items()))
        users = [
            f"--add-scram=SCRAM-SHA-{bits}=[name={USERNAME},password={PASSWORD}]"
            for bits in (256, 512)
        ]
        storage = ("format", "-t", "Y2UtZ2F0ZXdheS10ZXN0cw", "-c", self._file, *users)
        assert self._run("kafka.tools.StorageTool", *storage).wait() == 0, self.log

    @property
    def log(self):
        return (self._folder / "log").read_text()

    async def start(self):
        """Does nothing if it is running. Topics and ports survive a `stop`."""
        if self._process is None:
            self._process = self._run("kafka.Kafka", self._file)
            await eventually(self._serves, within=100)

    def stop(self):
        """kill -9."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    @asynccontextmanager
    async def admin(self):
        client = AIOKafkaAdminClient(bootstrap_servers=self.address)
        try:
            await client.start()
            yield client
        finally:
            await client.close()

    async def topic(self, partitions=1, **config):
        """Make a topic and return its name. `retention_ms=-1` sets `retention.ms`."""
        name = f"test-{uuid.uuid4().hex}"
        config = {key.replace("_", "."): str(value) for key, value in config.items()}
        async with self.admin() as admin:
            await admin.create_topics([NewTopic(name, partitions, 1, topic_configs=config)])

            async def described():
                return (await admin.describe_topics([name]))[0]["partitions"]

            await eventually(described)
        return name

    async def records(self, topic):
        """Everything in a topic now, as aiokafka's records."""
        async with self.admin() as admin:
            (described,) = await admin.describe_topics([topic])
        parts = [TopicPartition(topic, each["partition"]) for each in described["partitions"]]
        found = []
        async with AIOKafkaConsumer(
            bootstrap_servers=self.address, auto_offset_reset="earliest", fetch_max_wait_ms=50
        ) as consumer:
            consumer.assign(parts)
            total = sum((await consumer.end_offsets(parts)).values())
            while len(found) < total:
                found.append(await consumer.getone())
        return found

    async def _serves(self):
        assert self._process.poll() is None, self.log
        if "Kafka Server started" in self.log:
            with suppress(KafkaError):
                async with self.admin() as admin:
                    return (await admin.describe_cluster())["brokers"]
        await asyncio.sleep(0.1)

    def _run(self, *arguments):
        classes = TOOLS / "kafka" / "libs" / "*"
        # The JVM ends with the tests, even if they are killed.
        command = ["setpriv", "--pdeathsig=KILL", self._java, *JAVA_OPTIONS, "-cp", classes]
        with (self._folder / "log").open("wb") as log:
            return subprocess.Popen([*command, *arguments], stdout=log, stderr=log)

    def _remove(self):
        self.stop()
        shutil.rmtree(self._folder)

    def _keystore(self):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        issued = authority.issue_cert("127.0.0.1")
        # Kafka reads PKCS#8 only.
        key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
        pem = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        path = self._folder / "broker.pem"
        path.write_bytes(pem + issued.cert_chain_pems[0].bytes())
        return path

    def _properties(self):
        listeners = {name: f"{name}://127.0.0.1:{port}" for name, port in self.ports.items()}
        modules = {
            "plain": f'{LOGIN}.plain.PlainLoginModule required user_{USERNAME}="{PASSWORD}";',
            "scram-sha-256": f"{LOGIN}.scram.ScramLoginModule required;",
            "scram-sha-512": f"{LOGIN}.scram.ScramLoginModule required;",
        }
        return {
            "process.roles": "broker,controller",
            "node.id": 1,
            "log.dirs": self._folder / "data",
            "listeners": ",".join(listeners.values()),
            "advertised.listeners": ",".join(listeners[name] for name in PROTOCOLS),
            "listener.security.protocol.map": ",".join(
                ["CONTROLLER:PLAINTEXT", *(f"{name}:{name}" for name in PROTOCOLS)]
            ),
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": f"1@127.0.0.1:{self.ports['CONTROLLER']}",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self._keystore(),
            "sasl.enabled.mechanisms": ",".join(modules).upper(),
            **{
                f"listener.name.{name}.{method}.sasl.jaas.config": module
                for name in ("sasl_plaintext", "sasl_ssl")
                for method, module in modules.items()
            },
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "log.cleaner.enable": "false",
            "num.network.threads": 1,
            "num.io.threads": 2,
            # After a kill, the new process waits out the old one's session.
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 5000,
        }


@functools.cache
def _shared():
    return Kafka()


@pytest.fixture
async def kafka():
    """The running broker. Import this fixture, and mark the test `xdist_group("kafka")`."""
    broker = _shared()
    await broker.start()
    return broker
