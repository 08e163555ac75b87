"""Pays for one request: with a proof that was not taken, from the balance, or by signing.

Every request first goes out with no proof, so that its price and unit are known and checked before
anything is spent. A balance token alone would let the seller draw any price.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from functools import partial
from time import monotonic

import aiohttp

from ce_gateway import Refusal
from ce_gateway.money import Units
from ce_gateway.routing import shielded
from ce_gateway_payer.answers import (
    BALANCE,
    HOLD,
    MANIFEST,
    RETRY_SECONDS,
    TOKEN,
    Answer,
    apis_of,
    base_of,
)
from ce_gateway_payer.runners import RemoteRunner
from ce_gateway_payer.spending.accounts import CHANGE_SECONDS, SellerAccount
from ce_gateway_payer.spending.budget import Budget, Unsuitable
from ce_gateway_payer.spending.ceilings import SECONDS_AT_THE_START, Ceilings
from ce_gateway_payer.spending.funding import SessionFunder
from ce_gateway_payer.spending.refilling import KeyRefiller
from ce_gateway_payer.spending.saved_state import SavedProof, SavedState
from ce_gateway_payer.wallet import Proof, Purchase, Wallet

#: Sends the request with these headers. The flag says whether they pay for it.
Ask = Callable[[Mapping[str, str], bool], Awaitable[Answer]]

#: How often other calls may get to the balance first, before this one gives up.
MAX_ROUNDS = 32
#: A gateway's reasons for refusing a free call, which may pass once it knows who is calling.
FOR_KNOWN_PAYERS = ("unknown_payer", "unknown_job")
#: How often one call asks for a new challenge because the seller's offer has changed.
MAX_NEW_OFFERS = 2


class Buyer:
    """What every order shares."""

    def __init__(
        self,
        rail: str,
        wallet: Wallet,
        budget: Budget,
        ceilings: Ceilings,
        saved: SavedState,
        http: aiohttp.ClientSession,
        remembered: tuple[Mapping[str, str], list[SavedProof]],
    ) -> None:
        self.rail = rail
        self.wallet = wallet
        self.budget = budget
        self.ceilings = ceilings
        self.saved = saved
        self.http = http
        tokens, unspent = remembered
        self._accounts = {name: SellerAccount(name, saved, token) for name, token in tokens.items()}
        for signed in unspent:
            self._named(signed.account).keep(signed)

    async def account(self, runner: RemoteRunner) -> SellerAccount:
        return self._named(f"{base_of(runner.url)} (paid by {await self.wallet.payer()})")

    async def is_known_at(self, runner: RemoteRunner) -> bool:
        """Whether its seller has given us a token or a key."""
        keys = [await self.wallet.key_at(api) for api in apis_of(runner.url, runner.origin)]
        return any(keys) or bool((await self.account(runner)).token)

    def _named(self, name: str) -> SellerAccount:
        if name not in self._accounts:
            self._accounts[name] = SellerAccount(name, self.saved)
        return self._accounts[name]


class Order:
    """One call or reservation. `close` it when its answer has ended."""

    _account: SellerAccount
    _price: Units
    _ceiling: Units

    def __init__(self, buyer: Buyer, runner: RemoteRunner, ask: Ask) -> None:
        self._buyer = buyer
        self._runner = runner
        self._ask = ask
        self._open = ExitStack()
        #: Whether a challenge was taken up, and whether a proof then went out.
        self.is_priced = self.sent_proof = False
        self.names_a_job = False
        self.funding: SessionFunder | KeyRefiller | None = None
        self._has_waited = self._has_drawn = self._leaves_change = False
        #: Whether the charge can be less than the hold.
        self._varies = False
        self._rounds = self._new_offers = 0
        self._began = monotonic()

    async def place(self) -> Answer:
        """The answer that is the client's."""
        wallet, runner = self._buyer.wallet, self._runner
        while self._rounds < MAX_ROUNDS:
            introduced = await wallet.introduce(runner)
            asked_at = monotonic()
            challenge = await self._ask(introduced, False)
            if challenge.refusal in FOR_KNOWN_PAYERS:
                self.names_a_job = challenge.refusal == "unknown_job"
                return await self._identify(challenge, introduced)
            if challenge.status != 402:
                return challenge
            if (purchase := wallet.read(runner, challenge, introduced)) is None:
                if challenge.refusal == "payment_required" or runner.priced:
                    text = "the runner does not take this wallet's money"
                    raise Unsuitable(402, text, reason="wrong_rail")
                return challenge  # An app may answer 402 for reasons of its own.
            await self._check(purchase, challenge)
            terms = f"{runner.url} {purchase.unit} {str(challenge.fields.get('price_usd'))[:100]}"
            if (answer := await self._pay(purchase, terms, introduced, asked_at)) is not None:
                return answer
        text = "other calls keep spending the balance first; try again"
        raise Refusal(503, text, reason="balance_contended", headers={"Retry-After": "1"})

    def broke_off(self) -> None:
        """The answer did not reach its end, so the seller may give its price back."""
        self._leaves_change |= self.is_priced

    def close(self) -> None:
        if self.funding:
            self.funding.stop()
        if self._leaves_change:
            self._account.expect_change()
        self._open.close()

    async def _identify(self, refused: Answer, introduced: Mapping[str, str]) -> Answer:
        """It is free for whoever paid before. That was our change's owner, or our key."""
        account = await self._buyer.account(self._runner)
        answer = refused
        if account.token:
            answer = await self._ask({**introduced, TOKEN: account.token}, False)
            await account.note_token(answer)
        is_refused = answer.refusal in FOR_KNOWN_PAYERS or not account.token
        for api in apis_of(self._runner.url, self._runner.origin) if is_refused else ():
            if key := await self._buyer.wallet.key_at(api):
                return await self._ask({**introduced, **key}, False)
        return answer

    async def _check(self, purchase: Purchase, challenge: Answer) -> None:
        buyer, runner = self._buyer, self._runner
        ceiling = await buyer.ceilings.of(runner, purchase)
        self._account = account = await buyer.account(runner)
        # The challenge may ask only for what the balance lacks, and the ceiling is for the whole.
        self._price = price = max(purchase.price, challenge.full_price(buyer.rail))
        self._varies = challenge.fields.get("unit") in ("seconds", "usage")
        self._ceiling = price if ceiling is None else ceiling
        buyer.budget.check_price(price, self._ceiling)
        if not self.is_priced:
            self.is_priced = True
            self._open.enter_context(account.open_call(self._ceiling))

    async def _pay(
        self, purchase: Purchase, terms: str, introduced: Mapping[str, str], asked_at: float
    ) -> Answer | None:
        """None if it takes a new challenge."""
        if purchase.by_key:
            return await self._send_key(purchase)
        account = self._account
        # Proofs expire, and the balance does not.
        for signed in account.unspent:
            if found := purchase.reuse(signed.proof, signed.terms == terms):
                account.unspent.remove(signed)
                return await self._send_proof(*found, signed, is_new=False)
        is_exact = purchase.net and purchase.unit == "fixed"
        is_covered = is_exact and purchase.price <= 1
        may_be_covered = is_covered if is_exact else account.may_have_change
        if account.token and purchase.manifest_id and (may_be_covered or purchase.unit != "fixed"):
            # Once for each signature: a price of one unit looks covered when it is not.
            if not self._has_drawn:
                self._has_drawn = True
                return await self._draw(purchase, introduced)
            if is_covered and self._rounds < MAX_ROUNDS // 2 and account.calls > 1:
                return await self._draw(purchase, introduced)
        if not self._has_waited and await self._wait_for_change(purchase, is_covered, asked_at):
            self._has_waited, self._has_drawn = True, False
            return None
        account.require_trust()
        await purchase.prepare()
        self._rounds += 1
        self._has_drawn = account.may_have_change = False
        if (first := await self._sign_within_allowance(purchase, terms)) is None:
            raise _no_first_payment()
        return await self._send_proof(purchase, first.proof, first, is_new=True)

    async def _wait_for_change(self, purchase: Purchase, is_covered: bool, asked_at: float) -> bool:
        """Whether the balance may have grown since the challenge. Notices fees that were kept."""
        account = self._account
        http = self._buyer.http
        base = base_of(purchase.payment_url)
        if is_covered and account.calls > 1:
            await asyncio.sleep(CHANGE_SECONDS)  # Another call's answer will bring a token.
        elif asked_at < account.change_due_at:
            await asyncio.sleep(account.change_due_at - monotonic())
        elif account.surely_left < 1:
            return False
        if (owed := account.surely_left) >= 1 and not is_covered:
            balance = await account.balance(http, base)
            if balance + 1 < min(owed, account.surely_left):
                account.strike()
        return True

    async def _draw(self, purchase: Purchase, introduced: Mapping[str, str]) -> Answer | None:
        self._rounds += 1
        headers = {**introduced, TOKEN: self._account.token, MANIFEST: purchase.manifest_id}
        answer = await self._send(purchase, headers, 0, 0)
        if answer.is_stale:
            return self._after_stale(answer)
        refused = answer.refusal and answer.status in (402, 403) and not answer.number(HOLD)
        # A token or a manifest may have gone bad. Any other refusal will come again, unpaid.
        return None if refused else answer

    async def _send_key(self, purchase: Purchase) -> Answer | None:
        """The key's balance is on another rail, so the answer's amounts are not in our unit."""
        self._rounds += 1
        if self.funding:
            self.funding.stop()
        # A top-up goes on if the client leaves, so that we learn whether it was taken.
        if (key := await shielded(purchase.sign(self._ceiling))) is None:
            raise _no_first_payment()
        self.sent_proof = True
        if purchase.unit == "seconds":
            self.funding = KeyRefiller(lambda: shielded(purchase.sign(self._ceiling)))
        answer = await self._ask(key.headers, True)
        self._buyer.ceilings.note_paid(self._runner, purchase.unit or "fixed", purchase.price)
        return None if answer.status == 402 and purchase.too_early(answer) else answer

    async def _send_proof(
        self, purchase: Purchase, proof: Proof, signed: SavedProof, is_new: bool
    ) -> Answer | None:
        """None if it takes a new challenge."""
        is_spent = False
        self.sent_proof = True
        try:
            answer = await self._send_until_timely(purchase, proof, is_new)
            if answer.is_stale:
                # A proof that can pay for another manifest is kept, and the next round finds it.
                is_spent = bool(purchase.was_taken(answer))
                return (
                    self._after_void(answer, proof, is_new)
                    if is_spent
                    else self._after_stale(answer)
                )
            is_spent, is_final = self._judge(purchase, proof, answer, is_new)
            return answer if is_final else None
        finally:
            # A proof whose fate is unknown is sent again, since a seller takes it only once.
            if is_spent:
                self._buyer.saved.forget(signed)
            else:
                self._account.keep(signed)

    async def _send_until_timely(self, purchase: Purchase, proof: Proof, is_new: bool) -> Answer:
        """A seller's node may see a new channel a little after ours."""
        new = proof.amount if is_new else 0
        while True:
            answer = await self._send(purchase, proof.headers, proof.amount, new)
            if answer.status != 403 or BALANCE in answer.headers or not purchase.too_early(answer):
                return answer
            await asyncio.sleep(RETRY_SECONDS)

    def _judge(
        self, purchase: Purchase, proof: Proof, answer: Answer, is_new: bool
    ) -> tuple[bool, bool]:
        """Whether the proof is spent, and whether the answer is the client's."""
        if (was_taken := purchase.was_taken(answer)) is not None:
            return was_taken, True
        if BALANCE in answer.headers or answer.status < 400:
            return True, answer.refusal != "underpaid"
        if is_new or (answer.status not in (402, 403) and answer.refusal != "replay"):
            return False, True
        if answer.refusal not in ("replay", "manifest_spent"):
            # The proof has bought nothing, and never will.
            self._account.answered(proof.amount, proof.amount, failed=True)
        return True, False

    def _after_void(self, answer: Answer, proof: Proof, is_new: bool) -> Answer | None:
        """For a proof that only a stale offer could take. None if it takes a new challenge."""
        if not is_new:
            return None
        if not self._new_offers:
            self._account.write_off(min(proof.amount, self._ceiling), self._began)
        return self._after_stale(answer)

    def _after_stale(self, answer: Answer) -> Answer | None:
        """None if it takes a new challenge."""
        if self._new_offers == MAX_NEW_OFFERS:
            return answer
        self._new_offers += 1
        self._has_drawn = False
        return None

    async def _send(
        self, purchase: Purchase, headers: Mapping[str, str], paid: Units, new: Units
    ) -> Answer:
        buyer = self._buyer
        account = self._account
        unit = purchase.unit or "fixed"
        if self.funding:
            self.funding.stop()
        self.funding = None
        if unit == "seconds":
            sign = partial(self._sign, purchase, "")
            self.funding = SessionFunder(buyer.http, buyer.saved, account, purchase, sign, paid)
        left_before = self._leaves_change
        self._leaves_change = True
        try:
            answer = await self._ask(headers, True)
        except BaseException:
            account.unanswered()
            raise
        held = answer.number(HOLD)
        failed = answer.status >= 400
        self._leaves_change = left_before or bool(held and (answer.status >= 300 or self._varies))
        account.may_have_change |= bool(answer.number(BALANCE))
        if self.funding:
            self.funding.opened = True
            if failed:
                self.funding.stop()
        if held or not failed:
            account.answered(held or 0, new, failed)
        if held or paid:
            buyer.ceilings.note_paid(self._runner, unit, self._price)
        await account.note_token(answer)
        return answer

    async def _sign_within_allowance(self, purchase: Purchase, terms: str) -> SavedProof | None:
        account = self._account
        price = int(purchase.price)
        while price > account.allowance and account.signing:
            await asyncio.sleep(CHANGE_SECONDS)
        if price > account.allowance:
            text = "the seller asks for more than the ceiling for this call, in several payments"
            raise Refusal(402, text, reason="too_dear")
        room = min(self._ceiling, account.allowance)
        # The whole room is set aside, since tickets can be worth far more than their price.
        account.allowance -= room
        account.signing += 1
        used = price
        try:
            if signed := await self._sign(purchase, terms, room):
                seconds = 1 if purchase.unit == "fixed" else SECONDS_AT_THE_START
                used = max(price, signed.proof.amount // seconds)
            return signed
        except Refusal:
            used = 0
            raise
        finally:
            account.signing -= 1
            account.allowance += max(room - used, 0)

    async def _sign(self, purchase: Purchase, terms: str, room: Units = 0) -> SavedProof | None:
        """It goes on if the client leaves, and the proof is then kept for another call."""
        account, saved = self._account, self._buyer.saved

        async def sign() -> SavedProof | None:
            proof = await purchase.sign(room or self._ceiling)
            return None if proof is None else await saved.signed(account.name, terms, proof)

        def keep(task: asyncio.Task[SavedProof | None]) -> None:
            if not task.cancelled() and not task.exception() and (signed := task.result()):
                account.keep(signed)

        signing = asyncio.create_task(sign())
        try:
            return await asyncio.shield(signing)
        except asyncio.CancelledError:
            signing.add_done_callback(keep)
            raise


def _no_first_payment() -> Refusal:
    return Refusal(502, "the wallet made no first payment", reason="signer_refused")
