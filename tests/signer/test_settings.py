"""The `[signer]` section."""

import pytest

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import load_config
from tests.support.signer import SIGNER


class Approves:
    @hookimpl
    def authorize_signing(self):
        return True


PUBLIC = {"chain": {"network": "dev", "allow_public_dev": True}, "signer": {"listen": "0.0.0.0:1"}}
REAL = {"network": "arbitrum", "rpc_url": "http://127.0.0.1:1"}
EDGE = {"listen": "0.0.0.0:1", "routes": [{"upstream": "http://127.0.0.1:8937"}]}


@pytest.mark.parametrize(
    ("sections", "advice"),
    [
        ({"signer": {}}, r"add a \[chain\]"),
        (PUBLIC, "allow_unauthorized"),
        (PUBLIC | {"signer": {}, "edge": EDGE}, "allow_unauthorized"),
        ({"chain": REAL, "signer": {}}, "keystore_file: is required"),
        ({"chain": REAL, "signer": {"keystore_file": __file__}}, "max_hourly_price: is required"),
        (SIGNER | {"signer": {"max_fixed_price": "0"}}, "more than zero"),
        (SIGNER | {"signer": {"deposit_multiplier": 0}}, "deposit_multiplier"),
        (SIGNER | {"signer": {"auth_webhook": "example.com"}}, "absolute http"),
        (SIGNER | {"signer": {"auth_webhook": "http://a:b@example.com"}}, "no user name"),
        (SIGNER | {"signer": {"auth_webhook_headers": "A: b"}}, "needs auth_webhook_file"),
    ],
)
def test_unsafe_or_unusable_settings_say_what_to_change(sections, advice):
    with pytest.raises(ConfigError, match=advice):
        load_config(None, sections)


def test_a_public_signer_needs_only_one_kind_of_authorization():
    for extra in {"allow_unauthorized": True}, {"auth_webhook": "http://127.0.0.1:1"}:
        assert load_config(None, PUBLIC | {"signer": PUBLIC["signer"] | extra}).core.signer
    assert load_config(None, PUBLIC, [Approves()]).core.signer
