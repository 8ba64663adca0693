"""The routes for checkpoints, on a real kernel."""

import signal

import psutil

from kernel_provisioner.control import checkpoints, sandboxes
from tests.kernels import PATIENCE


def test_checkpoints_are_taken_listed_rewound_to_and_removed(server):
    settings = server.policy.read_text()
    server.policy.write_text(f'{settings}checkpoints = "manual"\ncheckpoint_max_size = "200MiB"\n')
    try:
        kernel_id = server.start_kernel("sandboxed-python")
    finally:
        server.policy.write_text(settings)
    client, at, data = server.client(kernel_id), f"kernels/{kernel_id}", server.project / "rewound.txt"

    def run(code):
        reply = client.execute(code, reply=True, timeout=PATIENCE)["content"]
        assert reply["status"] == "ok", reply

    def post(path, **body):
        response = server.call("POST", f"{at}/{path}", json=body)
        while response.status_code == 202:
            response = server.call("GET", f"{at}/outcome", params=response.json())
        return response.status_code, response.json()

    try:
        run("x = 1; open('rewound.txt', 'w').write('one')")
        point = post("checkpoint", label="loaded")[1]["checkpoint"]
        run("x = 2; open('rewound.txt', 'w').write('two')")
        listing = server.get(f"{at}/checkpoints")
        assert point | {"taken_back": []} in listing["checkpoints"] and listing["before"]["2"] == point["id"]

        for bad in ({}, {"cell": 0}, {"cell": 2, "checkpoint": "loaded"}, {"checkpoint": ""}, {"to": 2}):
            assert post("rewind", **bad)[0] == 400
        assert post("rewind", cell=1)[0] == post("rewind", checkpoint="none")[0] == 404
        assert "one line" in post("checkpoint", label="a\nb")[1]["message"]
        refused = server.call("POST", f"{at}/rewind", json={"cell": 2}, headers={"X-Refuse": "write kernels"})
        assert refused.status_code == 403

        data.write_text("mine")
        status, answer = post("rewind", cell=2)
        assert (status, [each["path"] for each in answer["conflicts"]]) == (409, ["rewound.txt"])
        assert data.read_text() == "mine"

        # While the warden stalls, the server answers, and the request gives way to a job.
        warden = psutil.Process(sandboxes.get(kernel_id).status.pid)
        warden.send_signal(signal.SIGSTOP)
        try:
            body = {"cell": 2, "force": True}
            started = server.call("POST", f"{at}/rewind", params={"wait": 0}, json=body)
            job = started.json()
            assert started.status_code == 202
            assert server.call("GET", f"{at}/outcome", params=job | {"wait": 0}).status_code == 202
            assert server.call("GET", "kernels/another/outcome", params=job).status_code == 404
        finally:
            warden.send_signal(signal.SIGCONT)
        while "job" in (rewound := server.get(f"{at}/outcome", **job)):
            pass
        assert (rewound["checkpoint"], rewound["restored"], data.read_text()) == (point["id"], 1, "one")
        run("assert x == 1")
        assert server.get(f"logs/{kernel_id}/groups")["rewound"]["previous"] == rewound["previous"]

        checkpoints.pause(sandboxes.get(kernel_id))
        assert server.get(at)["status"]["state"] == "paused"
        assert post("resume") == (200, {})
        assert server.get(at)["status"]["state"] == "idle"

        # With no room to save the present, a rewind could not be taken back.
        run("import random; large = random.randbytes(200 << 20)")
        status, answer = post("rewind", checkpoint="loaded")
        assert (status, answer.get("needs_force")) == (409, True)

        assert post("checkpoints/remove", checkpoint="loaded") == (200, {})
        assert point["id"] not in server.call("GET", f"{at}/checkpoints").text
    finally:
        client.stop_channels()
        server.call("DELETE", f"/api/kernels/{kernel_id}")
