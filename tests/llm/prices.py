from fractions import Fraction

PRICES = {
    "usd_per_million_input": "0.13",
    "usd_per_million_cached_input": "0.017",
    "usd_per_million_output": "0.41",
    "max_output_tokens": 100,
    "max_input_tokens": 2048,
}
CHAT = "/v1/chat/completions"


def used(entry):
    """Plain input, cached input and output, once the charge is seen to be exactly their price."""
    kinds = ("input", "cached_input", "output")
    counts = tuple(entry["usage"].get(f"{kind}_tokens", 0) for kind in kinds)
    rates = (Fraction(PRICES[f"usd_per_million_{kind}"]) for kind in kinds)
    usd = sum(count * rate for count, rate in zip(counts, rates, strict=True)) / 10**6
    assert Fraction(entry["usd"]) == usd
    assert entry["rail"] != "customers" or int(entry["amount"]) == usd * 10**18
    return counts
