"""With the real clients, against stores on the disk and a server on loopback."""

import gzip
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support import live
from truetune import BadInput
from truetune.checkpoint import folder
from truetune.observe.trackers import clients, relay


def tensorboard_losses(run, place=None):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [
        (event.step, event.value)
        for event in EventAccumulator(place or str(run.path / "tensorboard")).Reload().Scalars("loss")
    ]


def mlflow_losses(run):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{run.path}/mlflow.db")
    (found,) = client.search_runs([client.get_experiment_by_name("truetune").experiment_id])
    assert (found.info.status, found.data.params["train.steps"], "env" in found.data.params) == ("FINISHED", "4", False)
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(found.info.run_id, "loss"))


def wandb_losses(run):
    """Its log is LevelDB's: a header, then records with seven bytes of their own before them."""
    from wandb.proto.wandb_internal_pb2 import Record

    files, found = sorted(run.path.glob("wandb/offline-run-*/*.wandb")), {}
    assert len({file.name for file in files}) == 1
    for data in (file.read_bytes()[7:] for file in files):
        while data:
            size = int.from_bytes(data[4:6], "little")
            history, data = Record.FromString(data[7 : 7 + size]).history, data[7 + size :]
            values = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in history.item}
            found |= {history.step.num: values["loss"]} if "loss" in values else {}
    return sorted(found.items())


@pytest.mark.parametrize(
    ("name", "options", "losses"),
    [
        ("tensorboard", True, tensorboard_losses),
        ("mlflow", {}, mlflow_losses),
        ("wandb", {"mode": "offline"}, wandb_losses),
    ],
)
def test_a_resumed_run_continues_its_curves(saved, tokens, monkeypatch, tmp_path, capsys, name, options, losses):
    """The tracker joins after step 1, and step 3 is taken twice."""
    for variable in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "wandb-home"))
    keys = {"output": "run", "train__steps": 4, "checkpoint__every": 1, "optimizer__lr": 0.01}
    live.train_until(live.recipe(saved("llama"), tokens, **keys), 1)
    live.train_until(recipe := live.recipe(saved("llama"), tokens, trackers={name: options}, **keys), 3)
    shutil.rmtree("run/checkpoints/step-000003")
    run = live.train(recipe)
    assert losses(run) == [(line["step"], pytest.approx(line["loss"])) for line in run.metrics]
    said = capsys.readouterr()
    assert "tracker" not in said.out.replace("test_trackers", "")
    assert name not in said.err


class WandBServer(BaseHTTPRequestHandler):
    """As much of the service as its client needs. `server.runs` holds the logged lines of each run."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        answer = {}
        if self.path == "/graphql":
            answer = {"data": self.query(json.loads(body))}
        elif self.path.endswith("/file_stream"):
            lines = json.loads(body).get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.server.runs.setdefault(self.path.split("/")[-2], []).extend(lines)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def query(self, request):
        name = (request.get("variables") or {}).get("name")
        project = {"id": "p", "name": "truetune", "entity": {"id": "e", "name": "me"}}
        if "upsertBucket" in request["query"]:
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        if "createRunFiles" in request["query"]:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        if "RunResumeStatus" in request["query"] and (lines := self.server.runs.get(name)):
            counts = {"historyLineCount": len(lines), "eventsLineCount": 0, "logLineCount": 0}
            tails = {"historyTail": json.dumps(lines[-1:]), "eventsTail": "[]", "summaryMetrics": lines[-1]}
            run = {"id": name, "name": name, "config": "{}", "wandbConfig": '{"t": 1}', **counts, **tails}
            return {"model": {**project, "bucket": run}}
        return {}

    def log_message(self, *_):
        pass


@pytest.fixture
def wandb_runs(monkeypatch, tmp_path):
    import wandb

    with ThreadingHTTPServer(("127.0.0.1", 0), WandBServer) as server:
        server.runs = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        wandb.teardown()  # it reads the environment once
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        for variable in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            monkeypatch.setenv(variable, str(tmp_path / "wandb-home"))
        yield server.runs
        wandb.teardown()
        server.shutdown()


def test_online_wandb_resumes_after_the_last_step_that_its_server_has(wandb_runs, tmp_path):
    options = live.recipe("m", "d", trackers__wandb={"mode": "online"}).trackers.wandb
    first = clients.WandB(options, clients.Start(tmp_path, 0, [], None, {}))
    for step in (1, 2, 3):
        first.log(step, {"loss": 1 / step})
    first.close("stopped")

    resumed = clients.WandB(options, clients.Start(tmp_path, 2, [], first.id, {}))
    resumed.log(4, {"loss": 0.25})
    resumed.close("finished")
    assert resumed.last == 3
    assert [json.loads(line)["_step"] for line in wandb_runs[first.id]] == [1, 2, 3, 4]


def test_mlflow_records_changes_and_endings(tmp_path):
    from mlflow import MlflowClient

    options = live.recipe("m", "d", trackers__mlflow={}).trackers.mlflow
    first = clients.MLflow(options, clients.Start(tmp_path, 0, [], None, {}))
    first.close("failed")
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    assert client.get_run(first.id).info.status == "FAILED"

    clients.MLflow(options, clients.Start(tmp_path, 2, ["optimizer.lr"], first.id, {})).close("stopped")
    found = client.get_run(first.id)
    assert (found.info.status, found.data.tags["changed after step 2"]) == ("KILLED", "optimizer.lr")


@pytest.mark.long
def test_changed_steps_get_a_new_run_and_a_finished_run_can_be_sent_later(saved, tokens):
    from mlflow import MlflowClient

    keys = {"output": "run", "train__steps": 3, "checkpoint__every": 1, "trackers__mlflow": {}}
    live.train_until(live.recipe(saved("llama"), tokens, **keys), 2)
    shutil.rmtree("run/checkpoints/step-000002")
    run = live.train(live.recipe(saved("llama"), tokens, optimizer__lr=0.05, **keys), accept_changes=True)
    client = MlflowClient(f"sqlite:///{run.path}/mlflow.db")
    new, old = client.search_runs([client.get_experiment_by_name("truetune").experiment_id])
    assert (old.info.status, new.info.status, new.data.params["optimizer.lr"]) == ("KILLED", "FINISHED", "0.05")
    rates = sorted((metric.step, metric.value) for metric in client.get_metric_history(new.info.run_id, "lr"))
    assert rates == [(line["step"], line["lr"]) for line in run.metrics]

    live.train(live.recipe(saved("llama"), tokens, optimizer__lr=0.05, trackers__tensorboard__folder="all", **keys))
    assert [step for step, _ in tensorboard_losses(run, "all/run")] == [1, 2, 3]


def test_a_refused_start_leaves_no_file_of_a_tracker_in_the_way(saved, tokens):
    keys = {"output": "run", "trackers__tensorboard": True}
    with pytest.raises(BadInput, match=r"data\.packing"):
        live.train(live.recipe(saved("mamba"), tokens, data__packing=True, **keys))
    folder.require_ours(Path("run"))


def test_no_failing_tracker_stops_training(saved, tokens, monkeypatch, capsys):
    ended = threading.Event()
    monkeypatch.setitem(sys.modules, "mlflow", None)
    monkeypatch.setitem(clients.CLIENTS, "wandb", lambda *_: ended.wait())
    monkeypatch.setattr(relay, "CLOSING_SECONDS", 2)
    trackers = {"mlflow": True, "wandb": True, "tensorboard": {"folder": f"{tokens}/x"}}
    assert live.train(live.recipe(saved("llama"), tokens, trackers=trackers)).verification["passed"]
    ended.set()
    said = capsys.readouterr().out
    assert all(said.count(f"The tracker {name} ") == 1 for name in trackers)
    assert "truetune[mlflow]" in said


def test_nothing_is_sent_unless_asked(saved, tokens, monkeypatch):
    asked = []
    monkeypatch.setattr(relay, "CLIENTS", dict.fromkeys(clients.CLIENTS, lambda *start: asked.append(start)))
    run = live.train(live.recipe(saved("llama"), tokens, trackers={"wandb": False}))
    assert not asked
    assert not Path(run.path / "trackers.json").exists()


def test_a_password_is_not_stored():
    with pytest.raises(BadInput, match="holds a password"):
        live.recipe("m", "d", trackers__mlflow__uri="postgresql://me:secret@localhost/db")
