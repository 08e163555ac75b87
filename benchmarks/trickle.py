"""Gets a trickle channel from a gateway under test, as a runner would."""

import json

from benchmarks import peers


def new_channel(root: str, app: str) -> str:
    runner = {"runner_url": app, "app": "video"}
    registered = peers.post(f"{root}/runners/heartbeat", runner, {"Authorization": peers.SECRET})
    runner_id = registered["runner_id"]
    session_id = peers.post(f"{root}/apps/{runner_id}/session")["session_id"]
    for index in range(2):  # A keep-alive may come first.
        with peers.DIRECT.open(f"{registered['o2r']['url']}/{index}") as response:
            if token := json.load(response).get("session_token"):
                break
    made = peers.post(
        f"{root}/runner/{runner_id}/session/{session_id}/channels",
        {"channels": [{"name": "video"}]},
        {"Livepeer-Session-Token": token},
    )
    return str(made["channels"][0]["url"])
