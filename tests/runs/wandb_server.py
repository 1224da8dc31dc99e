"""A stand-in for W&B's server, on loopback: what the real client and agent need, and no more."""

import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Run:
    def __init__(self):
        self.fields, self.rows, self.summary, self.exit_code = {}, [], {}, None

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.fields["config"]).items()}


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = defaultdict(Run)
        self.deleted, self.deleted_status = set(), 410
        self.status = 200  # any other is the answer to every request
        self.asked_for = []  # the id of each run that a client tried to open
        self.sweep = None  # its YAML
        self.trials = {}  # the parameters of each id that the agent has yet to get
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def delete(self, run_id):
        del self.runs[run_id]
        self.deleted.add(run_id)

    def graphql(self, query, variables):
        operation = re.search(r"(?:query|mutation)\s+(\w+)", query)[1]
        if operation == "RunResumeStatus":
            self.asked_for.append(variables["name"])
        if self.status != 200:
            return self.status, {"errors": [{"message": f"status {self.status}"}]}
        if operation == "UpsertBucket" and variables["name"] in self.deleted:
            message = f"run {variables['name']} was previously created and deleted"
            return self.deleted_status, {"errors": [{"message": f"{message}; try a new run id"}]}
        return 200, {"data": getattr(self, operation, lambda _: {})(variables)}

    def stream(self, run_id, body):
        if self.status != 200:
            return self.status, {}
        run, files = self.runs[run_id], body.get("files", {})
        run.rows += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
        for line in files.get("wandb-summary.json", {}).get("content", []):
            run.summary = json.loads(line)
        run.exit_code = body.get("exitcode", run.exit_code)
        return 200, {}

    def Viewer(self, _):
        return {"viewer": {"id": "me", "entity": "me", "username": "me", "teams": {"edges": []}}}

    GetViewer = GetDefaultEntity = Viewer

    def RunResumeStatus(self, variables):
        if not (run := self.runs.get(variables["name"])):
            return {"model": None}
        bucket = {
            "name": variables["name"],
            "config": run.fields["config"],
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.rows),
            "historyTail": json.dumps([json.dumps(row) for row in run.rows[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "wandbConfig": '{"t": {}}',
        }
        return {"model": {"bucket": bucket}}

    def UpsertBucket(self, variables):
        fields = self.runs[variables["name"]].fields
        fields |= {key: value for key, value in variables.items() if value is not None}
        project = {"name": fields["project"], "entity": {"name": fields.get("entity", "me")}}
        bucket = {"id": fields["name"], "name": fields["name"], "project": project}
        return {"upsertBucket": {"bucket": bucket | {"displayName": fields["displayName"]}}}

    def CreateRunFiles(self, variables):
        files = [{"name": name, "uploadUrl": f"{self.url}/file"} for name in variables["files"]]
        return {"createRunFiles": {"runID": "run", "uploadHeaders": [], "files": files}}

    def ArtifactType(self, _):
        return {"project": None}

    def CreateArtifact(self, _):
        return {"createArtifact": {"artifact": {"id": "artifact", "state": "COMMITTED"}}}

    def UpsertSweep(self, variables):
        self.sweep = variables["config"]
        project = {"name": variables["projectName"], "entity": {"name": "me"}}
        return {"upsertSweep": {"sweep": {"name": "sweep1", "project": project}}}

    def SweepWithRuns(self, _):
        return {"project": {"sweep": {"config": self.sweep, "runs": {"edges": []}}}}

    def CreateAgent(self, _):
        return {"createAgent": {"agent": {"id": "agent"}}}

    def Heartbeat(self, variables):
        commands = []
        if self.trials and not json.loads(variables["runState"]):
            run_id = next(iter(self.trials))
            args = {key: {"value": value} for key, value in self.trials.pop(run_id).items()}
            program = re.search(r"^program: (.*)", self.sweep, re.MULTILINE)[1]
            commands = [{"type": "run", "run_id": run_id, "program": program, "args": args}]
        return {"agentHeartbeat": {"commands": json.dumps(commands)}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        status, answer = 200, {}
        if self.path == "/graphql":
            request = json.loads(body)
            status, answer = self.server.graphql(request["query"], request.get("variables"))
        elif self.path.endswith("/file_stream"):
            status, answer = self.server.stream(self.path.split("/")[-2], json.loads(body))
        text = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_PUT = do_GET = do_POST

    def log_message(self, *arguments):
        pass
