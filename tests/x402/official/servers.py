"""Usage: servers.py PORT RPC_URL KEY PAY_TO. The official facilitator, and a seller that uses it.

The facilitator is at the root, and the seller's one route is /shop/work.
"""

import sys

import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from x402 import x402FacilitatorSync, x402ResourceServer
from x402.http import FacilitatorConfig, HTTPFacilitatorClient, PaymentOption, RouteConfig
from x402.http.middleware.fastapi import PaymentMiddlewareASGI
from x402.mechanisms.evm import FacilitatorWeb3Signer
from x402.mechanisms.evm.exact.register import (
    register_exact_evm_facilitator,
    register_exact_evm_server,
)
from x402.schemas.helpers import parse_payment_payload, parse_payment_requirements

NETWORK = "eip155:84532"
port, rpc_url, key, pay_to = sys.argv[1:]
facilitator, service, shop = x402FacilitatorSync(), FastAPI(), FastAPI()
register_exact_evm_facilitator(facilitator, FacilitatorWeb3Signer(key, rpc_url), NETWORK)


def shown(model):
    return model.model_dump(by_alias=True, exclude_none=True)


@service.get("/supported")
def supported():
    return shown(facilitator.get_supported())


@service.post("/{operation}")
def ask(operation: str, body: dict):
    offer = parse_payment_requirements(body["x402Version"], body["paymentRequirements"])
    act = {"verify": facilitator.verify, "settle": facilitator.settle}[operation]
    return shown(act(parse_payment_payload(body["paymentPayload"]), offer))


@shop.get("/shop/work")
def work(status: int = 200):
    return JSONResponse({"sold": status == 200}, status)


class Client(HTTPFacilitatorClient):
    def get_supported(self):
        # The middleware asks for it on the event loop, which would have to answer too.
        return facilitator.get_supported()


server = x402ResourceServer(Client(FacilitatorConfig(url=f"http://127.0.0.1:{port}")))
option = PaymentOption(scheme="exact", pay_to=pay_to, price="$0.01", network=NETWORK)
shop.add_middleware(
    PaymentMiddlewareASGI,
    routes={"GET /shop/work": RouteConfig(accepts=[option])},
    server=register_exact_evm_server(server, NETWORK),
)


async def both(scope, receive, send):
    await (shop if scope["path"].startswith("/shop") else service)(scope, receive, send)


uvicorn.run(both, host="127.0.0.1", port=int(port), lifespan="off", log_level="warning")
