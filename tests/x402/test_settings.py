"""The `[x402]` section, and how the gateway proves itself to a facilitator."""

import base64
import json
import time

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, utils

from ce_gateway import ConfigError
from ce_gateway.gateway import Gateway, load_config
from tests.x402.parties import PAY_TO, USDC, decoded, paying

REAL = {"network": "base", "pay_to": PAY_TO, "facilitator_url": "https://facilitator.test"}
OTHER_TOKEN = {"asset": "0x" + "12" * 20, "asset_name": "Dollar", "asset_version": "1"}


def config(x402, listen="127.0.0.1:0", **more):
    sidecar = {"app": "http://127.0.0.1:9", "price": "0.01", "unit": "fixed"}
    x402 = {name: value for name, value in x402.items() if value is not None}
    settings = {"sidecar": sidecar, "orchestrator": {"listen": listen}, "x402": x402}
    return load_config(None, settings | more)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pay_to": PAY_TO[:-1] + "D"}, "x402.pay_to: does not match its own checksum"),
        ({"pay_to": None}, "pay_to is required"),
        ({"network": "base-sepolia", "pay_to": USDC}, "the token's own address"),
        ({"facilitator_url": None}, "no default facilitator"),
        ({"network": "arbitum"}, 'did you mean "arbitrum"'),
        ({"network": "eip155:1"}, "needs asset"),
        (OTHER_TOKEN, "needs asset"),
        ({"asset_decimals": 18}, "other than USDC"),
        ({"network": "dev"}, "remove facilitator_url"),
        ({"proof_lifetime": "5s"}, "proof_lifetime must be"),
        ({"cdp_key_id": "k"}, "need each other"),
        ({"cdp_key_id": "k", "cdp_key_secret_file": "secret"}, "must be an Ed25519 key"),
        ({"facilitator_headers_file": "secret"}, 'line 1 must be "Name: value"'),
        ({"rpc_url_file": "secret"}, "rpc_url must"),
    ],
)
def test_a_mistake_says_what_to_change(changes, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret").write_text("hunter2")
    with pytest.raises(ConfigError, match=message) as error:
        config(REAL | changes)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("x402", [{"network": "dev"}, REAL | {"network": "eip155:421614"}])
def test_play_money_on_a_public_listener_must_be_asked_for(x402):
    with pytest.raises(ConfigError, match="allow_public_dev"):
        config(x402, "0.0.0.0:8935")
    config(x402 | {"allow_public_dev": True}, "0.0.0.0:8935")
    config(REAL, "0.0.0.0:8935")


async def test_play_balances_never_become_real(tmp_path, facilitator):
    async with Gateway(config({"network": "dev"}, data_dir=str(tmp_path))):
        pass
    with pytest.raises(ConfigError, match="balances are in play money"):
        async with Gateway(config(facilitator.section(network="base"), data_dir=str(tmp_path))):
            pass


@pytest.mark.parametrize(
    "play",
    [{"stripe": {"mode": "dev"}}, {"chain": {"network": "dev"}, "tickets": {}}],
    ids=["cards", "tickets"],
)
async def test_play_credit_from_a_rail_that_is_gone_never_becomes_real(tmp_path, facilitator, play):
    shared = {"customers": {}, "data_dir": str(tmp_path)}
    sidecar = {"app": "http://127.0.0.1:9", "price": "0.01", "unit": "fixed"}
    settings = {"sidecar": sidecar, "orchestrator": {"listen": "127.0.0.1:0"}}
    async with Gateway(load_config(None, settings | shared | play)):
        pass
    with pytest.raises(ConfigError, match="balances are in play money"):
        async with Gateway(config(facilitator.section(network="base"), **shared)):
            pass


async def test_another_token_is_priced_in_its_own_decimals_by_both_halves(seller, buyer, http):
    gateway = await seller(network="eip155:31337", asset_decimals=18, **OTHER_TOKEN)
    response = await http.get(gateway.url)
    (offer,) = decoded(response.headers["PAYMENT-REQUIRED"])["accepts"]
    assert (offer["amount"], offer["extra"]["name"]) == (str(10**16), "Dollar")
    assert (await response.json())["accepts"] == []
    flags = {"network": "eip155:31337", "asset": OTHER_TOKEN["asset"], "asset_decimals": "18"}
    proxy = await buyer(gateway.url, **flags)
    assert ((await http.get(proxy.url)).status, proxy.budget.spent) == (200, 10_000)


@pytest.mark.parametrize("algorithm", ["EdDSA", "ES256"])
async def test_the_facilitator_gets_static_headers_and_a_signed_jwt(
    seller, facilitator, payer, http, tmp_path, algorithm
):
    if algorithm == "EdDSA":
        key = ed25519.Ed25519PrivateKey.generate()
        secret = base64.b64encode(key.private_bytes_raw() + key.public_key().public_bytes_raw())
    else:
        key, form = ec.generate_private_key(ec.SECP256R1()), serialization.PrivateFormat
        plain = serialization.NoEncryption()
        secret = key.private_bytes(serialization.Encoding.PEM, form.TraditionalOpenSSL, plain)
    (tmp_path / "key").write_bytes(secret)
    (tmp_path / "headers").write_text("# ours\r\nX-Tenant: a: b\r\n")
    files = {"cdp_key_secret_file": "key", "facilitator_headers_file": "headers"}
    gateway = await seller(cdp_key_id="k1", **{n: str(tmp_path / f) for n, f in files.items()})
    assert (await http.get(gateway.url, headers=paying(payer.proof()))).status == 200

    assert facilitator.headers["X-Tenant"] == "a: b"
    parts = facilitator.headers["Authorization"].removeprefix("Bearer ").split(".")
    header, claims, signature = (base64.urlsafe_b64decode(part + "==") for part in parts)
    header, claims, signed = json.loads(header), json.loads(claims), ".".join(parts[:2]).encode()
    assert (header["alg"], header["kid"], len(header["nonce"])) == (algorithm, "k1", 32)
    assert claims["uris"] == [f"POST {facilitator.url.removeprefix('http://')}/x402/settle"]
    assert (claims["sub"], claims["iss"], claims["exp"] - claims["nbf"]) == ("k1", "cdp", 120)
    assert claims["nbf"] <= time.time() < claims["exp"]
    if algorithm == "EdDSA":
        key.public_key().verify(signature, signed)
    else:
        der = utils.encode_dss_signature(*map(int.from_bytes, (signature[:32], signature[32:])))
        key.public_key().verify(der, signed, ec.ECDSA(hashes.SHA256()))
