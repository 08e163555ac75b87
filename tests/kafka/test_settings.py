import pytest

from ce_gateway import ConfigError
from ce_gateway.gateway import load_config
from tests.support.signer import SIGNER

LOGIN = {"username": "u", "password": "s3cret"}


def kafka_settings(**settings):
    section = {"broker": "kafka.example.com", "topic": "events"} | settings
    return load_config(None, SIGNER | {"kafka": section}).core.kafka


@pytest.mark.parametrize(
    ("settings", "server", "protocol"),
    [
        ({"broker": "a"}, "a:9093", "SSL"),
        ({"broker": " KAFKA://A/ "}, "a:9092", "PLAINTEXT"),
        ({"broker": "kafkas://[::1]:7"}, "[::1]:7", "SSL"),
        ({"broker": "kafkas://a", **LOGIN}, "a:9096", "SASL_SSL"),
        ({"broker": "kafka://a", "auth_method": "PLAIN", **LOGIN}, "a:9094", "SASL_PLAINTEXT"),
    ],
)
def test_the_scheme_and_credentials_choose_the_protocol_and_port(settings, server, protocol):
    broker = kafka_settings(**settings).connection
    options = broker.client_options()
    assert (options["bootstrap_servers"], options["security_protocol"]) == (server, protocol)
    assert "s3cret" not in repr(broker)


def test_the_defaults():
    settings = kafka_settings()
    assert (settings.outbox_max_bytes, settings.auth_method) == (256 << 20, "scram-sha-512")


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        *(
            ({"broker": broker}, "must be one")
            for broker in ("a:1,b:2", "http://a", "a:0", "a:70000", "kafka://u:s3cret@a", "")
        ),
        *(({"topic": topic}, "1 to 249") for topic in ("", ".", "..", "a b", "a" * 250)),
        ({"username": "u"}, "together"),
        ({"password": "s3cret"}, "together"),
        ({"auth_method": "gssapi"}, "scram-sha-512"),
        ({"ca_file": __file__}, "no PEM certificate"),
        ({"ca_file": __file__, "broker": "kafka://a"}, "needs TLS"),
    ],
)
def test_a_bad_setting_says_what_to_change(settings, advice):
    with pytest.raises(ConfigError, match=advice) as caught:
        kafka_settings(**settings)
    assert "s3cret" not in str(caught.value)


def test_kafka_needs_a_signer_or_an_orchestrator():
    with pytest.raises(ConfigError, match=r"add \[signer\]"):
        load_config(None, {"kafka": {"broker": "a", "topic": "t"}})


def test_charges_have_a_topic_of_their_own():
    assert kafka_settings().topic_of_charges == "events-charges"
    with pytest.raises(ConfigError, match="must differ"):
        kafka_settings(charges_topic="events")
    with pytest.raises(ConfigError, match=r"kafka\.topic: is required"):
        kafka_settings(topic=None)
