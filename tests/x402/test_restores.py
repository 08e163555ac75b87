"""After a restore, a spent proof is refused, though the facilitator would take it."""

from tests.support.backups import back_up, restore, same_place
from tests.x402.parties import decoded, paying, refusal


async def test_proofs_from_before_are_void_and_new_ones_work_at_once(
    seller, buyer, payer, facilitator, http, tmp_path
):
    gateway = await seller()
    saved = await back_up(gateway, tmp_path / "one.backup")
    spent = [paying(payer.proof(seconds)) for seconds in (60, 300, 415)]
    for proof in spent:
        assert (await http.get(gateway.url, headers=proof)).status == 200
    await restore(gateway, saved, after_losing_the_store=True)
    gateway = await seller(sections=same_place(gateway))
    verified = len(facilitator.asked["verify"])
    for proof in spent:
        answer = await http.get(gateway.url, headers=proof)
        assert refusal(answer) == (402, "proof_void")
    assert len(facilitator.asked["verify"]) == verified

    asked = decoded(answer.headers["PAYMENT-REQUIRED"])["accepts"][0]["maxTimeoutSeconds"]
    for skew in (-100, 0, 100):
        fresh = paying(payer.proof(asked + skew))
        assert (await http.get(gateway.url, headers=fresh)).status == 200
    assert (await http.get((await buyer(gateway.url)).url)).status == 200
