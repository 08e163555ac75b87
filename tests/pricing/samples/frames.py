"""Usage: frames.py [HOST:PORT KEY]. A grpcio service that reports frames, or a client of it."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc


def render(request, context):
    yield from (b"frame" for _ in range(int(request)))
    context.set_trailing_metadata([("gateway-usage", f"frames={int(request)}")])


def heard(request, context):
    context.send_initial_metadata([("gateway-usage", "frames=1")])
    return dict(context.invocation_metadata()).get("gateway-usage", "nothing").encode()


def serve():
    methods = {
        "Render": grpc.unary_stream_rpc_method_handler(render),
        "Heard": grpc.unary_unary_rpc_method_handler(heard),
    }
    handlers = [grpc.method_handlers_generic_handler("film.Studio", methods)]
    server = grpc.server(ThreadPoolExecutor(4), handlers)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    server.wait_for_termination()


def buy(address, key):
    sent = [("authorization", f"Bearer {key}"), ("gateway-usage", "frames=0")]
    with grpc.insecure_channel(address) as channel:
        call = channel.unary_stream("/film.Studio/Render")
        said = [len(list(call(b"24", metadata=sent, timeout=60)))]
        said.append(channel.unary_unary("/film.Studio/Heard")(b"", metadata=sent).decode())
        try:
            list(call(b"not a number", metadata=sent, timeout=60))
        except grpc.RpcError as error:
            said.append(error.code().name)
    print(json.dumps(said))


buy(*sys.argv[1:]) if sys.argv[1:] else serve()
