"""The example plugins that extend the signer, and what any `sign_ticket` is held to."""

import asyncio
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import load_config
from ce_gateway_tickets.keystore import write_keystore
from ce_gateway_tickets.protocol import wire
from ce_gateway_tickets.protocol.keys import Key, checksummed, recover
from tests.support.programs import EXAMPLES, free_port
from tests.support.signer import SIGNER, Recorder, challenge

KEY_PROCESS, SIGNER_AUTH = EXAMPLES / "key_process.py", EXAMPLES / "signer_auth.py"


async def test_the_key_can_live_in_another_process(signer, stack, tmp_path):
    key, keystore, password = Key.generate(), tmp_path / "key.json", tmp_path / "password"
    write_keystore(keystore, key, "hunter2", light=True)
    password.write_text("hunter2\n")
    # A socket's path has room for about 100 bytes.
    socket = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "key.sock"
    sections = {"key_process": {"socket": str(socket)}}
    with pytest.raises(ConfigError, match="the key process does not answer"):
        await signer(KEY_PROCESS, sections=sections)

    async def stop(holder):
        with suppress(ProcessLookupError):
            holder.kill()
        await holder.wait()

    async def hold():
        holder = await asyncio.create_subprocess_exec(
            sys.executable, "-u", KEY_PROCESS, keystore, password, socket, stdout=-1
        )
        stack.push_async_callback(stop, holder)
        assert b"Running" in await holder.stdout.readline()
        return holder

    holder = await hold()
    assert stat.S_IMODE(socket.stat().st_mode) & 0o077 == 0
    service = await signer(KEY_PROCESS, recorder := Recorder(), sections=sections)
    assert await service.address() == checksummed(key.address)
    assert not list(service.gateway.data_dir.glob("*.key"))
    info = challenge(price=100_000)
    first = await service.pay(info)
    params = wire.read_params(info.ticket_params)
    assert [
        recover(params.ticket_hash(key.address, ticket.sender_nonce), ticket.sig)
        for ticket in first.payment.ticket_sender_params
    ] == [key.address] * 100

    await stop(holder)
    assert ((await service.pay(info, after=first)).status, len(recorder.events)) == (503, 1)
    await hold()
    assert (await service.pay(info, after=first)).nonces[0] == 101


def test_with_a_sign_ticket_plugin_a_real_network_needs_no_keystore():
    chain = {"network": "arbitrum", "rpc_url": "http://127.0.0.1:1"}
    sections = {"chain": chain, "key_process": {"socket": "key.sock"}}
    assert load_config(None, SIGNER | sections, [KEY_PROCESS]).core.signer


class Kms:
    def __init__(self):
        self.key, self.spoil = Key.generate(), lambda signatures: signatures

    @hookimpl
    def sign_ticket(self, messages):
        return self.spoil([self.key.sign(message) for message in messages])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda signatures: None,
        lambda signatures: signatures[1:],
        lambda signatures: signatures[::-1],
        lambda signatures: [each.hex() for each in signatures],
        lambda signatures: [signatures[0][:64] + b"\0", *signatures[1:]],
    ],
)
async def test_signatures_that_an_orchestrator_would_refuse_are_never_billed(signer, spoil):
    service = await signer(kms := Kms(), recorder := Recorder())
    kms.spoil = spoil
    assert ((await service.pay()).status, recorder.events) == (500, [])


async def test_the_key_must_be_that_of_the_named_account(signer):
    kms = Kms()
    address = checksummed(kms.key.address)
    assert await (await signer(kms, account=address)).address() == address
    with pytest.raises(ConfigError, match=f"the key is that of {address}"):
        await signer(kms, account="0x" + "11" * 20)


async def test_an_api_key_at_the_edge_names_who_pays(signer, tmp_path):
    keys, address = tmp_path / "keys", f"127.0.0.1:{free_port()}"
    keys.write_bytes(b"\xef\xbb\xbfann key-a\r\n\r\nbob key-b\r\n")
    sections = {
        "edge": {"listen": "127.0.0.1:0", "routes": [{"upstream": f"http://{address}"}]},
        "signer_auth": {"keys_file": str(keys)},
    }
    service = await signer(SIGNER_AUTH, recorder := Recorder(), sections=sections, listen=address)
    service.gateway.urls["signer"] = service.gateway.urls["edge"]

    first = await service.pay(headers={"X-Api-Key": "key-a", "Signer-Auth-Id": "bob"})
    assert [event["data"]["auth_id"] for event in recorder.events] == ["ann"]
    for headers, status in (
        ({"X-Api-Key": "key-a"}, 200),
        ({"X-Api-Key": "key-b"}, 403),
        ({"X-Api-Key": "wrong"}, 401),
        ({"Signer-Auth-Id": "ann"}, 401),
        ({}, 401),
    ):
        assert (await service.pay(after=first, headers=headers)).status == status


@pytest.mark.parametrize(
    ("keys", "listen", "advice"),
    [
        ("ann a\nbob", "127.0.0.1:1", "line 2"),
        ("ann a\nbob a", "127.0.0.1:1", "line 2"),
        ("ann a", "0.0.0.0:1", "use loopback"),
    ],
)
def test_signer_auth_refuses_settings_that_would_mix_payers_up(keys, listen, advice):
    sections = SIGNER | {"signer": {"listen": listen}, "signer_auth": {"keys": keys}}
    with pytest.raises(ConfigError, match=advice):
        load_config(None, sections, [SIGNER_AUTH])
