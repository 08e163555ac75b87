"""A grpcio service of bytes, in the apps' environment. Prints its port, then each call's end."""

import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc


def echo(request, context):
    context.send_initial_metadata([("x-first", "1")])
    context.set_trailing_metadata([("x-last-bin", b"\0\xff")])
    return request


def metadata(request, context):
    return json.dumps(dict(context.invocation_metadata())).encode()


def count(request, context):
    return (b"%d" % number for number in range(int(request)))


def total(requests, context):
    return b"%d" % sum(map(len, requests))


def shout(requests, context):
    for request in requests:
        if request == b"spoil":
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "not a word")
        if request == b"slow":
            threading.Event().wait(0.3)
        yield request.upper()


def fail(request, context):
    context.abort(grpc.StatusCode.OUT_OF_RANGE, "no café")


def fail_later(request, context):
    yield b"some"
    context.abort(grpc.StatusCode.DATA_LOSS, "the rest is gone")


def crash(request, context):
    """grpcio's status message is then "Exception calling application: ", with that space."""
    raise ValueError


def crash_later(requests, context):
    yield from requests
    raise ValueError


def pad(request, context):
    context.send_initial_metadata([("x-first", " 1")])
    return request


def hang(request, context):
    """A generator that is cancelled at its `yield` never goes on, so the callback prints."""
    ended = threading.Event()
    context.add_callback(lambda: (os.write(1, request + b"\n"), ended.set()))
    yield b"%d" % min(context.time_remaining(), 10**6)
    ended.wait(60)


METHODS = {
    "Echo": grpc.unary_unary_rpc_method_handler(echo),
    "Metadata": grpc.unary_unary_rpc_method_handler(metadata),
    "Count": grpc.unary_stream_rpc_method_handler(count),
    "Total": grpc.stream_unary_rpc_method_handler(total),
    "Shout": grpc.stream_stream_rpc_method_handler(shout),
    "Fail": grpc.unary_unary_rpc_method_handler(fail),
    "FailLater": grpc.unary_stream_rpc_method_handler(fail_later),
    "Crash": grpc.unary_unary_rpc_method_handler(crash),
    "CrashLater": grpc.stream_stream_rpc_method_handler(crash_later),
    "Pad": grpc.unary_unary_rpc_method_handler(pad),
    "Hang": grpc.unary_stream_rpc_method_handler(hang),
}

if __name__ == "__main__":
    handlers = [grpc.method_handlers_generic_handler("test.App", METHODS)]
    server = grpc.server(ThreadPoolExecutor(8), handlers)
    if len(sys.argv) > 1:
        pem = Path(sys.argv[1]).read_bytes()
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(pem, pem)]))
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    server.wait_for_termination()
