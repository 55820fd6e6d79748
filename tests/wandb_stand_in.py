"""As much of a W&B server, on loopback, as the real client and `wandb agent` need."""

import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class StandIn(ThreadingHTTPServer):
    def __init__(self, sweep="", trials=()):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sweep, self.trials = sweep, list(trials)
        self.runs = defaultdict(dict)  # by id: what the client has said of each
        self.streams = defaultdict(lambda: defaultdict(list))  # by id and file name
        self.uploads = {}
        self.down = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def history(self, run_id):
        return [json.loads(line) for line in self.streams[run_id]["wandb-history.jsonl"]]

    def summary(self, run_id):
        return json.loads(self.streams[run_id]["wandb-summary.json"][-1])

    def config(self, run_id):
        return {name: entry["value"] for name, entry in json.loads(self.runs[run_id]["config"]).items()}

    def stream(self, run_id, request):
        for name, chunk in request.get("files", {}).items():
            self.streams[run_id][name][chunk["offset"] :] = chunk["content"]
        if "exitcode" in request:
            self.runs[run_id]["exitcode"] = request["exitcode"]
        return {"exitcode": None, "limits": {}}

    def graphql(self, operation, given):
        if operation == "UpsertBucket":
            name = given.get("name") or given["id"]
            self.runs[name].update({key: value for key, value in given.items() if value is not None})
            project = {"id": "p", "name": self.runs[name].get("project"), "entity": {"id": "e", "name": "team"}}
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}, "inserted": True}}
        if operation == "RunResumeStatus":
            return {"model": {"id": "p", "bucket": self.resume_status(given["name"])}}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.url}/upload/{given['run']}/{name}"} for name in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        if operation == "SweepWithRuns":
            return {"project": {"sweep": {"id": "s", "config": self.sweep, "runs": {"edges": []}}}}
        if operation == "CreateAgent":
            return {"createAgent": {"agent": {"id": "agent"}}}
        if operation == "Heartbeat":
            commands = [self.trials.pop(0)] if self.trials and given["runState"] == "{}" else []
            return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}
        user = {"id": "u", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": user, "serverInfo": {"features": []}}

    def resume_status(self, name):
        if name not in self.runs:
            return None
        history = self.streams[name]["wandb-history.jsonl"]
        return {
            **{"id": name, "name": name, "config": self.runs[name]["config"], "wandbConfig": '{"t": 1}'},
            **{"historyLineCount": len(history), "eventsLineCount": 0, "logLineCount": 0},
            **{"historyTail": json.dumps(history[-1:]), "eventsTail": "[]", "summaryMetrics": "{}"},
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.body()
        if self.server.down:
            self.answer({}, 503)
        elif self.path.endswith("/file_stream"):
            self.answer(self.server.stream(self.path.split("/")[-2], json.loads(body)))
        elif self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s*(\w*)", request["query"])[1]
            self.answer({"data": self.server.graphql(operation, request.get("variables") or {})})
        else:
            self.answer({}, 404)

    def do_PUT(self):
        self.server.uploads[self.path.removeprefix("/upload/")] = self.body()
        self.answer({})

    def body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
