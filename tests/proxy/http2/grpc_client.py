"""Calls grpc_app.py with grpcio: `ADDRESS CA_FILE KEY JOB...`. Prints each job's result."""

import json
import queue
import sys
from pathlib import Path

import grpc

address, ca_file, key, *jobs = sys.argv[1:]
OPTIONS = [("grpc.enable_http_proxy", 0)]
if ca_file:
    trust = grpc.ssl_channel_credentials(Path(ca_file).read_bytes())
    channel = grpc.secure_channel(address, trust, OPTIONS)
else:
    channel = grpc.insecure_channel(address, OPTIONS)
AS_CUSTOMER = {"metadata": [("authorization", f"Bearer {key}")] if key else []}


def call(kind, name, request, **options):
    return getattr(channel, kind)(f"/test.App/{name}")(request, **AS_CUSTOMER, **options)


def unary():
    answer = channel.unary_unary("/test.App/Echo").future(b"hi", **AS_CUSTOMER)
    first, last = dict(answer.initial_metadata()), dict(answer.trailing_metadata())
    return [answer.result().decode(), first["x-first"], last["x-last-bin"].hex()]


def large():
    data = bytes(range(256)) * 12_000
    return call("unary_unary", "Echo", data) == data


def metadata():
    return json.loads(call("unary_unary", "Metadata", b""))


def server_stream():
    return [each.decode() for each in call("unary_stream", "Count", b"3")]


def client_stream():
    return int(call("stream_unary", "Total", (bytes(10_000) for _ in range(300))))


def both_ways(last=b"b"):
    """Each message waits for the answer to the one before."""
    words, heard = queue.Queue(), []
    answers = call("stream_stream", "Shout", iter(words.get, None))
    for word in (b"a", last):
        words.put(word)
        heard.append(next(answers).decode())
    words.put(None)
    return heard + list(answers)


def spoil():
    both_ways(b"spoil")


def spoil_ahead():
    """All of the request is sent before the answer begins."""
    list(call("stream_stream", "Shout", iter([b"slow", b"spoil"])))


def fail():
    call("unary_unary", "Fail", b"")


def fail_later():
    list(call("unary_stream", "FailLater", b""))


def crash():
    call("unary_unary", "Crash", b"")


def crash_later():
    answers = call("stream_stream", "CrashLater", iter([b"a", b"b"]))
    assert [next(answers), next(answers)] == [b"a", b"b"]
    next(answers)


def pad():
    call("unary_unary", "Pad", b"")


def deadline():
    list(call("unary_stream", "Hang", b"deadline", timeout=1.5))


def cancel():
    answers = call("unary_stream", "Hang", b"cancel", timeout=500)
    seconds_left = int(next(answers))
    answers.cancel()
    return 400 < seconds_left <= 510


def outcome(job):
    try:
        return globals()[job]()
    except grpc.RpcError as error:
        refusal = dict(error.trailing_metadata() or ()).get("gateway-refusal")
        return [error.code().name, error.details(), refusal]


print(json.dumps([outcome(job) for job in jobs]))
