"""Livepeer's contracts on Arbitrum One, or on any chain with Ethereum's JSON-RPC."""

import asyncio
import time
from contextlib import suppress
from fractions import Fraction
from itertools import compress
from time import monotonic
from typing import Any, cast

import aiohttp
import msgspec

from ce_gateway_tickets.chain.contracts import BONDING, BROKER, ROUNDS, encode_call
from ce_gateway_tickets.chain.interface import (
    Call,
    Chain,
    ChainUnavailable,
    Funds,
    Head,
    Receipt,
    Reverted,
    SignedTransaction,
    WrongChain,
)
from ce_gateway_tickets.chain.logs import Log, LogSearch, payouts
from ce_gateway_tickets.chain.rate import Observation
from ce_gateway_tickets.chain.rpc import At, Data, NodeRefused, Quantity, RpcNode, to_hex
from ce_gateway_tickets.protocol.keys import Sender, checksummed, keccak
from ce_gateway_tickets.protocol.ticket import Ticket
from ce_gateway_tickets.settings import ChainSettings

#: Arbitrum makes several blocks a second, so a node whose newest is this old has fallen behind.
MAX_BLOCK_AGE = 600
#: Ethereum makes at most one block in this many seconds.
L1_SECONDS = 12
#: Arbitrum's L1 number follows Ethereum's in steps, of about this many blocks.
L1_STEP = 5
#: A transaction that is stuck at this multiple of today's fee is not stuck for want of a fee.
MAX_OVERBID = 4
AT_A_LOSS = "its gas could cost more than it pays"
NO_GAS_MONEY = "the key's wallet has insufficient funds for the gas"


class _Block(msgspec.Struct, rename="camel"):
    hash: Data
    number: Quantity
    timestamp: Quantity
    base_fee_per_gas: Quantity | None = None
    l1_block_number: Quantity | None = None

    @property
    def l1_number(self) -> int:
        return int(self.number if self.l1_block_number is None else self.l1_block_number)

    @property
    def pin(self) -> At:
        return {"blockHash": to_hex(self.hash), "requireCanonical": True}


class _Receipt(msgspec.Struct, rename="camel"):
    status: Quantity
    block_hash: Data
    block_number: Quantity
    logs: list[Log]
    gas_used: Quantity
    effective_gas_price: Quantity


class EthereumChain(Chain):
    """The `Chain` behind an RPC node."""

    def __init__(self, settings: ChainSettings, http: aiohttp.ClientSession) -> None:
        super().__init__(settings.poll_interval)
        assert settings.rpc_url and settings.chain_id and settings.controller
        self.name = str(settings.chain_id)
        self._settings = settings
        self._chain_id = settings.chain_id
        self._controller = settings.controller
        self._node = RpcNode(settings.rpc_url.get_secret_value(), http)
        self._logs = LogSearch(self._node)
        #: By ticket hash: the transaction that redeemed it, or the block that its search is at.
        self._searches: dict[bytes, bytes | int] = {}
        self._contracts: dict[str, bytes] = {}
        self._head: Head | None = None
        self._head_hash = b""
        self._fresh_until = self._moved_at = self._read_at = 0.0
        self._block_seconds = 0
        self._cause = "the node has not answered yet"

    def head(self) -> Head:
        if self._head is None or monotonic() > self._fresh_until:
            raise ChainUnavailable(self._cause)
        return self._head

    def earliest_time(self, block: int) -> float:
        return self._read_at + (block - self.head().block - L1_STEP) * self._block_seconds

    async def refresh(self) -> None:
        began = monotonic()
        asked_at = time.time()
        try:
            if not self._contracts:
                await self._connect()
            block = await self._block("latest")
            behind = time.time() - block.timestamp > MAX_BLOCK_AGE
            if behind and self._settings.network == "arbitrum":
                raise ChainUnavailable("the node's newest block is more than ten minutes old")
            if block.hash != self._head_hash:
                head = await self._read_head(block)
                if self._head is None or head.block > self._head.block:
                    self._moved_at = began
                self._head, self._head_hash = head, block.hash
            await self._read_gas(block)
        except ChainUnavailable as error:
            self._cause = error.cause
            raise
        stalled = began - self._moved_at > self._settings.max_stall
        self.stall = "the L1 block has stood still for over chain.max_stall" if stalled else None
        self._read_at = asked_at
        # The pace of a chain that counts its own blocks is unknown, so it is taken to be fast.
        self._block_seconds = 1 if block.l1_block_number is None else L1_SECONDS
        self._fresh_until = began + self._settings.max_head_age
        self._cause = "the node has not answered within chain.max_head_age"

    async def read_funds(self, sender: bytes, recipient: bytes) -> Funds:
        broker = self._contract(BROKER)
        at = (await self._block("latest")).pin
        words = ",".join(["uint256"] * 4)
        (deposit, withdraw_round, reserve, _), claimable = await asyncio.gather(
            self._node.read(broker, "getSenderInfo(address)", sender, returns=words, at=at),
            self._claimable(sender, recipient, at),
        )
        return Funds(deposit, reserve, claimable, withdraw_round)

    async def balance(self, address: bytes) -> int:
        return int(await self._node.ask(Quantity, "eth_getBalance", to_hex(address), "latest"))

    async def earned_fees(self, address: bytes) -> int:
        return await self._word(self._contract(BONDING), "pendingFees(address,uint256)", address, 0)

    async def is_used(self, ticket_hash: bytes) -> bool:
        return bool(await self._word(self._contract(BROKER), "usedTickets(bytes32)", ticket_hash))

    async def redemption(self, ticket: Ticket) -> Receipt | None:
        place = self._searches.get(ticket.hash) or (await self._block("latest")).number
        if isinstance(place, int):
            place = await self._logs.back_from(place, self._contract(BROKER), ticket)
        receipt = None
        if isinstance(place, bytes):
            receipt = await self.receipt(place, ticket)
            goes_on = receipt is not None and not receipt.final
        else:
            # Its secret was not out before its parameters expired, so no older block has it.
            oldest = ticket.params.expiration_block
            goes_on = place > 0 and (await self._block(hex(place))).l1_number >= oldest
        if goes_on:
            self._searches[ticket.hash] = place
        else:
            self._searches.pop(ticket.hash, None)
        return receipt

    async def nonce(self, address: bytes, at: str = "latest") -> int:
        return int(await self._node.ask(Quantity, "eth_getTransactionCount", to_hex(address), at))

    async def prepare(
        self, key: Sender, call: Call, nonce: int, budget: int | None = None
    ) -> SignedTransaction:
        gas = await self._gas(key, call)
        base_fee, tip = await self._market()
        cap = self._settings.max_fee_per_gas
        if cap is not None and cap < base_fee:
            raise ChainUnavailable("the base fee is above chain.max_fee_per_gas")
        needed = min(base_fee + tip, cap or 2**256)
        if budget is not None and budget < gas * needed:
            raise Reverted(AT_A_LOSS)
        affordable = await self._spendable(key, call, budget) // gas
        if affordable < needed:
            raise Reverted(NO_GAS_MONEY)
        max_fee = min(2 * base_fee + tip, cap or 2**256, affordable)
        return await self._sign(key, call, nonce, gas, max_fee, min(tip, max_fee))

    async def outbid(
        self, key: Sender, call: Call, stuck: SignedTransaction, budget: int | None = None
    ) -> SignedTransaction | None:
        base_fee, tip = await self._market()
        going = 2 * base_fee + tip
        # Nodes replace a transaction only if both fees rise by a tenth.
        least = stuck.max_fee * 9 // 8 + 1
        least_tip = stuck.tip * 9 // 8 + 1
        most = min(MAX_OVERBID * going, self._settings.max_fee_per_gas or 2**256)
        if least > most:
            return None
        gas = stuck.gas
        # On Arbitrum the gas includes the cost of L1 data, which may be what has risen.
        with suppress(Reverted):
            gas = max(gas, await self._gas(key, call))
        most = min(most, await self._spendable(key, call, budget) // gas)
        if least > most:
            return None
        max_fee = min(max(least, going), most)
        return await self._sign(
            key, call, stuck.nonce, gas, max_fee, min(max(least_tip, tip), max_fee)
        )

    async def send(self, signed: SignedTransaction) -> None:
        try:
            await self._node.ask(Data, "eth_sendRawTransaction", to_hex(signed.raw))
        except NodeRefused:
            # Each kind of node has its own words for "I have this already".
            if not await self.holds(signed):
                raise

    async def holds(self, signed: SignedTransaction) -> bool:
        known = await self._node.ask(msgspec.Raw, "eth_getTransactionByHash", to_hex(signed.hash))
        return bytes(known) != b"null"

    async def receipt(
        self, transaction_hash: bytes, ticket: Ticket | None = None
    ) -> Receipt | None:
        """With `ticket`, only its part: one transaction may redeem many."""
        shape = cast(type[_Receipt | None], _Receipt | None)
        found = await self._node.ask(shape, "eth_getTransactionReceipt", to_hex(transaction_hash))
        if found is None:
            return None
        # In this order: a block that is canonical after its height was final is final.
        final = found.block_number <= (await self._block("finalized")).number
        if (await self._block(hex(found.block_number))).hash != found.block_hash:
            return None
        redeemed = payouts(found.logs, self._contract(BROKER))
        paid = [amount for log, amount in redeemed if ticket is None or log.redeems(ticket)]
        gas = found.gas_used * found.effective_gas_price
        if ticket is not None:
            if not paid:
                return None
            # The first takes the remainder, so that the shares add up.
            share, rest = divmod(gas, len(redeemed))
            gas = share + rest * redeemed[0][0].redeems(ticket)
        return Receipt(transaction_hash, found.status == 1, final, sum(paid), gas)

    async def close(self) -> None:
        """The HTTP client is the caller's."""

    async def observe_rate(self) -> Observation:
        feed, read = self._settings.eth_usd_feed, self._node.read
        assert feed is not None
        (
            (description,),
            decimals,
            (number, answer, _, updated_at, answered_in),
        ) = await asyncio.gather(
            read(feed, "description()", returns="string"),
            self._word(feed, "decimals()"),
            read(feed, "latestRoundData()", returns="uint80,int256,uint256,uint256,uint80"),
        )
        if description.replace(" ", "") != "ETH/USD" or decimals > 255:
            raise ChainUnavailable("chain.eth_usd_feed is not an ETH/USD feed")
        if not (0 < number <= answered_in and answer > 0 and 0 < updated_at <= time.time()):
            raise ChainUnavailable("its newest round is not a valid observation")
        return Observation(Fraction(10 ** (18 + decimals), answer), updated_at)

    async def _connect(self) -> None:
        found = await self._node.ask(Quantity, "eth_chainId")
        if found != self._chain_id:
            raise WrongChain(f"chain.rpc_url: the node is on chain {found}, not {self._chain_id}")
        if not await self._node.ask(Data, "eth_getCode", to_hex(self._controller), "latest"):
            raise WrongChain(f"chain.controller: {checksummed(self._controller)} is not a contract")
        contracts = {}
        for name in (BROKER, ROUNDS, BONDING):
            address = await self._word(
                self._controller, "getContract(bytes32)", keccak(name.encode())
            )
            if not 0 < address < 2**160:
                raise WrongChain(f"chain.controller: it knows no {name}")
            contracts[name] = address.to_bytes(20)
        self._contracts = contracts

    async def _read_head(self, block: _Block) -> Head:
        rounds = self._contract(ROUNDS)
        bonding = self._contract(BONDING)
        at = block.pin
        watched = list(self.watched)
        initialized, current, validity, paused, *flags = await asyncio.gather(
            self._word(rounds, "lastInitializedRound()", at=at),
            self._word(rounds, "currentRound()", at=at),
            self._word(self._contract(BROKER), "ticketValidityPeriod()", at=at),
            self._word(self._controller, "paused()", at=at),
            *(
                self._word(bonding, f"is{standing}Transcoder(address)", each, at=at)
                for each in watched
                for standing in ("Active", "Registered")
            ),
        )
        # A round can be initialized with a zero hash, and the contract refuses its tickets.
        usable, hash_of = initialized, "blockHashForRound(uint256)"
        while not (round_hash := await self._word(rounds, hash_of, usable, at=at)):
            if usable <= max(current - validity, 0):
                break
            usable -= 1
        number = block.l1_number
        if self._head is not None:
            # What has expired stays expired, even if a lagging node answers.
            number, current = max(number, self._head.block), max(current, self._head.current_round)
        return Head(
            number,
            usable,
            round_hash.to_bytes(32),
            current,
            validity,
            bool(paused),
            active=frozenset(compress(watched, flags[::2])),
            unregistered=frozenset(watched).difference(compress(watched, flags[1::2])),
            initialized=initialized == current,
            deadline=await self._deadline(usable, usable + validity - current, number, at),
        )

    async def _deadline(self, created: int, rounds_left: int, number: int, at: At) -> int:
        """It is read once a round, and at every block of the tickets' last round."""
        if rounds_left > 1 and self._head is not None and self._head.round == created:
            return self._head.deadline
        views = ("currentRoundStartBlock()", "roundLength()", "blockNum()")
        start, length, now = await asyncio.gather(
            *(self._word(self._contract(ROUNDS), view, at=at) for view in views)
        )
        return number + start + rounds_left * length - now

    async def _read_gas(self, block: _Block) -> None:
        if self.watched:
            price = await self._node.ask(Quantity, "eth_gasPrice")
            money = await self.balance(self.redeemer) if self.redeemer else 0
            self.gas_price = int(max(block.base_fee_per_gas or 0, price))
            self.gas_money = money

    async def _spendable(self, key: Sender, call: Call, budget: int | None) -> int:
        """A node takes no transaction whose greatest cost is more than the wallet holds."""
        left = await self.balance(key.address) - self._encode(key, call)[2]
        return left if budget is None else min(left, budget)

    async def _claimable(self, sender: bytes, recipient: bytes, at: At) -> int:
        signature = "claimableReserve(address,address)"
        try:
            return await self._word(self._contract(BROKER), signature, sender, recipient, at=at)
        except NodeRefused as error:
            # The contract underflows all round if the pool grows after a full share is claimed.
            if "revert" in error.said.lower():
                return 0
            raise

    def _contract(self, name: str) -> bytes:
        if name not in self._contracts:
            raise ChainUnavailable(self._cause)
        return self._contracts[name]

    async def _block(self, tag: str) -> _Block:
        return await self._node.ask(_Block, "eth_getBlockByNumber", tag, False)

    async def _word(
        self, contract: bytes, signature: str, *arguments: object, at: At = "latest"
    ) -> int:
        (word,) = await self._node.read(contract, signature, *arguments, returns="uint256", at=at)
        return int(word)

    async def _market(self) -> tuple[int, int]:
        """The base fee and the going tip."""
        block, price = await asyncio.gather(
            self._block("latest"), self._node.ask(Quantity, "eth_gasPrice")
        )
        base_fee = int(block.base_fee_per_gas or 0)
        return base_fee, max(price - base_fee, 0)

    async def _gas(self, key: Sender, call: Call) -> int:
        to, data, value = self._encode(key, call)
        trial = {"from": to_hex(key.address), "to": to_hex(to), "data": to_hex(data)}
        try:
            gas = await self._node.ask(Quantity, "eth_estimateGas", trial | {"value": hex(value)})
        except NodeRefused as error:
            # Any lasting refusal counts: one call that cannot run must not hold up those behind it.
            raise Reverted(error.said.removeprefix("execution reverted: ")) from None
        return gas * 3 // 2

    async def _sign(
        self, key: Sender, call: Call, nonce: int, gas: int, max_fee: int, tip: int
    ) -> SignedTransaction:
        to, data, value = self._encode(key, call)
        fields: dict[str, Any] = {
            "type": 2,
            "chainId": self._chain_id,
            "nonce": nonce,
            "to": to,
            "data": data,
            "value": value,
            "gas": gas,
            "maxFeePerGas": max_fee,
            "maxPriorityFeePerGas": tip,
        }
        raw = await key.sign_transaction(fields)
        return SignedTransaction(raw, keccak(raw), nonce, gas, max_fee, tip)

    def _encode(self, key: Sender, call: Call) -> tuple[bytes, bytes, int]:
        contract, data, value = encode_call(call, key.address)
        return self._contract(contract), data, value
