"""What `truetune submit` refuses before the queue, and what it says that it could not check. It needs no Slurm."""

import json
import math
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, LlamaConfig

from tests.support import hub_server, live, submitting, tiny
from tests.support.ranks import skip_unless_supported
from tests.support.submitting import memory_of
from truetune import BadInput, Run
from truetune.checkpoint.folder import RunInfo
from truetune.cli import submit as submit_command
from truetune.data import sampling
from truetune.launch.slurm import planner, unhashed
from truetune.launch.slurm.planner import Findings
from truetune.monitor.trackers import packages
from truetune.recipe import syntax
from truetune.recipe.schema import without_defaults

ONE_H100 = ["--slurm.gpus_per_node", 1, "--slurm.device", "h100"]
MODULE = ["--slurm.setup", "module load cuda"]


def dry_run(model, data, *words, **options):
    return submitting.submit("--dry-run", "--model.name", model, "--data.train", data, *words, **options)


def assert_refused(done, cause, can_be_forced=False):
    assert (done.exit_code, done.stdout) == (2, ""), done.output
    assert cause in done.stderr.partition("error: ")[2], done.stderr
    assert ("--force" in done.stderr) == can_be_forced


def assert_accepted(done, *said):
    assert (done.exit_code, done.stdout[:12]) == (0, "#!/bin/bash\n"), done.output
    assert all(text in done.stderr for text in said), done.stderr


def as_file(recipe):
    Path("job.yaml").write_text(syntax.dump(without_defaults(recipe)))
    return "job.yaml"


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    tiny.build("llama").save_pretrained(folder, max_shard_size="60KB")
    tiny.tokenizer().save_pretrained(folder)
    return folder


def test_a_good_job_gets_its_script_and_the_plan_s_key_lines(saved, chats):
    done = dry_run(saved("llama"), chats, *ONE_H100, "--output", "run", "--slurm.time", 60)
    assert_accepted(done, "1 x h100", "Not checked: whether Slurm would run the job")
    assert done.stderr.count("Not checked") == 1
    assert len(memory_of(done.stdout)) == 1
    assert not Path("run").exists()


REFUSED_BY_THE_JOB = {
    "context": ({"data__max_length": 257}, "context length is 256"),
    "lora": ({"lora__targets": "no_such_layer"}, "no_such_layer"),
    "columns": ({"data__columns": {"messages": "absent"}}, "absent"),
    "tokens": ({"data__max_length": 3}, "max_length"),
    "function": ({"evaluate__metrics": "mine.py:absent", "data__validation": 0.3}, "has no function absent"),
    "tool-calls": ({"evaluate__metrics": "tool_call", "data__validation": 0.3}, "tool"),
    "teacher": ({"objective": {"name": "distill", "teacher": "someone/uncached"}}, "objective.teacher"),
}


@pytest.mark.cases(usual=["context", "lora", "function"], slow=["columns", "tokens", "teacher", "tool-calls"])
@pytest.mark.parametrize(("keys", "cause"), REFUSED_BY_THE_JOB.values(), ids=REFUSED_BY_THE_JOB)
def test_it_refuses_with_the_job_s_own_message(saved, chats, keys, cause):
    Path("mine.py").write_text("def score(answer, reference, row):\n    return 1\n")
    recipe = live.recipe(saved("llama"), chats, output="run", slurm__setup="module load cuda", **keys)
    done = submitting.submit(as_file(recipe), "--dry-run", "--force")
    with pytest.raises(BadInput, match=cause) as refusal:
        live.train(recipe)
    assert_refused(done, str(refusal.value).rpartition(".jsonl")[2][-40:])


@pytest.mark.cases(usual=["missing"], slow=["cut", "code", "row"])
@pytest.mark.parametrize("fault", ["missing", "cut", "code", "row"])
def test_a_damaged_model_or_row_is_refused(sharded, chats, fault):
    shutil.copytree(sharded, "model")
    shard = sorted(Path("model").glob("*.safetensors"))[-1]
    cause = shard.name
    if fault == "missing":
        shard.unlink()
    elif fault == "cut":
        os.truncate(shard, shard.stat().st_size - 8)
    elif fault == "code":
        Path("model/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "a.B"}}))
        cause = "model.trust_remote_code"
    else:
        chats.write_text(chats.read_text() + '{"messages": 5}\n')
        cause = "line 13"
    assert_refused(dry_run("model", chats, *MODULE), cause)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "model.name: there is no folder"),
        (MODULE, "Did you mean llama?"),
        (["--slurm.setup", "source venv/bin/activate && export A=b"], "there is no folder"),
        (["--slurm.container.image", "ubuntu:24.04"], "there is no folder"),
    ],
)
def test_a_missing_folder_is_an_error_unless_the_job_may_get_it(tokens, words, cause):
    Path("models/llama").mkdir(parents=True)
    assert_refused(dry_run("./models/lama", tokens, *words), cause)


def test_a_path_under_a_mount_is_checked_where_this_machine_has_it(saved, tokens):
    container = f"{{image: 'ubuntu:24.04', mounts: ['{saved('llama').parent}:/models']}}"
    words = ["--slurm.container", container, "--data.max_length", 257]
    assert_refused(dry_run("/models/absent", tokens, *words), "which the container sees as /models/absent")
    assert_refused(dry_run(f"/models/{saved('llama').name}", tokens, *words), "context length", can_be_forced=True)


@pytest.mark.parametrize("words", [["--slurm.container.image", "ubuntu:24.04"], ["--slurm.setup", "./stage.sh"]])
def test_a_model_that_only_the_job_sees_is_named_with_what_depends_on_it(tokens, words):
    done = dry_run("/opt/only/there", tokens, *words)
    assert_accepted(done, "Not checked: /opt/only/there (model.name)", "Not checked: the model and its weights")
    assert_refused(dry_run("/opt/only/there", "absent.jsonl", "--slurm.container.image", "a:b"), "absent.jsonl")


@pytest.mark.parametrize(
    "words",
    [
        ["--slurm.setup", "cd $SLURM_TMPDIR && tar xf ~/all.tar"],
        ["--slurm.srun_options", "[--container-image=a, --container-workdir=/work]"],
    ],
)
def test_a_job_that_changes_its_directory_reads_relative_paths_from_there(words):
    done = dry_run("./model", "rows.jsonl", "--output", "run", *words)
    assert_accepted(done, "Not checked: model (model.name)", "rows.jsonl (data.train)")
    tree = syntax.load(done.stdout.partition("<<'RECIPE' || exit 1\n")[2].partition("\nRECIPE\n")[0])
    assert (tree["model"]["name"], tree["output"]) == ("./model", str(Path("run").absolute()))
    assert f"{Path.cwd()}/rows.jsonl" not in done.stdout


def test_a_model_that_the_setup_may_fetch_can_be_forced(tokens):
    words = ["--slurm.setup", "hf download org/name --local-dir fetched"]
    assert_refused(dry_run("fetched", tokens, *words), "model.name: fetched", can_be_forced=True)
    assert_accepted(dry_run("fetched", tokens, *words, "--force"), "Not checked: the model")


def test_the_model_is_checked_although_only_the_job_sees_the_data(sharded):
    shutil.copytree(sharded, "model")
    words = ["model", "/local/data.jsonl", *ONE_H100, "--slurm.setup", "./stage.sh"]
    assert_refused(dry_run(*words), "Set output")
    words += ["--output", "run"]
    done = dry_run(*words)
    assert_accepted(done, "Not checked: /local/data.jsonl (data.train)", "Not checked: the rows")
    assert len(memory_of(done.stdout)) == 1
    assert_refused(dry_run(*words, "--lora.targets", "no_such_layer"), "no_such_layer", can_be_forced=True)
    next(Path("model").glob("*.safetensors")).unlink()
    assert_refused(dry_run(*words), "named in its model.safetensors.index.json", can_be_forced=True)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--output", "tokens.jsonl/run"], "tokens.jsonl is not a folder"),
        (["--slurm.directives=--gpus=2", "--slurm.ranks_per_node", 4], "Each needs one"),
        (["--slurm.directives=--gres=gpu:6", "--parallel.tensor", 4], "a multiple of 4 ranks"),
        (["--slurm.save_seconds", 300], "as soon as it starts"),
        (["--env.A=${NOT_SET_ANYWHERE}"], "NOT_SET_ANYWHERE"),
        (["--trackers.wandb", "true"], "pip install 'truetune[wandb]'"),
        (["--memory", "much"], "--memory much"),
    ],
)
def test_what_needs_no_model_is_refused_before_the_model_is_read(tokens, monkeypatch, words, cause):
    submitting.pretend(monkeypatch, ["8|9000|gpu:8|(null)"], "DefaultTime=00:05:00")
    monkeypatch.setattr(packages, "_is_installed", lambda _: False)
    assert_refused(dry_run("m", tokens, *words, findings=Findings(error="The model was read.")), cause)


def test_a_read_only_folder_is_refused(tokens, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_, **__: False)  # permissions do not bind root
    assert_refused(dry_run("m", tokens, "--output", "a/b"), "is read-only for you")


def test_a_package_that_the_container_may_have_is_a_note(tokens):
    findings = Findings(error="Images need Pillow. Install it with `pip install pillow`.")
    assert_refused(dry_run("m", tokens, findings=findings), "Pillow")
    done = dry_run("m", tokens, "--slurm.container.image", "ubuntu:24.04", findings=findings)
    assert_accepted(done, "The job needs it", "Not checked: the model and its weights")


def test_only_an_estimate_can_be_overruled(saved, tokens):
    words = [saved("llama"), tokens, *ONE_H100, "--memory", "0.2"]  # CUDA's own share is more
    assert_refused(dry_run(*words), "does not fit", can_be_forced=True)
    assert_accepted(dry_run(*words, "--force"), "does not fit")
    large = ["--model.init", "random", "--model.config.vocab_size", 1_000_000]  # 640 MB of training state
    assert_refused(dry_run(*words, *large, "--force"), "does not fit")


@pytest.mark.long
def test_an_assumed_card_that_is_too_small_is_refused_until_one_is_named(saved, tokens):
    words = [saved("llama"), tokens, "--slurm.gpus_per_node", 1, "--model.init", "random"]
    assert_refused(dry_run(*words, "--model.config.vocab_size", 150_000_000), "slurm.device", can_be_forced=True)


def test_bf16_is_refused_on_a_card_without_it(saved, tokens):
    done = dry_run(saved("llama"), tokens, "--slurm.directives=--gres=gpu:t4:1", "--model.precision", "bf16")
    assert_refused(done, "bf16, which a t4 does not have")


def test_accepting_changes_in_an_empty_default_folder_gets_a_note(saved, tokens):
    assert_accepted(dry_run(saved("llama"), tokens, "--accept-changes"), "--accept-changes has no effect")


def test_a_full_disk_is_refused(saved, tokens, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=1000))
    assert_refused(dry_run(saved("llama"), tokens, "--output", "run", "--force"), "more on the disk")


@pytest.mark.slow
def test_a_run_folder_is_refused_as_the_job_would_refuse_it(saved, tokens):
    def submit(*words, **keys):
        return submitting.submit(as_file(recipe(**keys)), "--dry-run", *words)

    def recipe(**keys):
        usual = {"train__steps": 3, "optimizer__schedule": "constant", "optimizer__warmup_steps": 0}
        return live.recipe(saved("llama"), tokens, output="run", **usual | keys)

    live.train_until(recipe(), 2)
    files = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
    assert_accepted(submit(), "Resume from step 2 of 3")
    assert_refused(submit(seed=5), "seed: 0 there, 5 here")
    assert_accepted(submit("--accept-changes", seed=5), "Accepted from step 3 on")
    rows = tokens.read_text()
    tokens.write_text(rows + rows)
    assert_refused(submit(), "the data has changed")
    tokens.write_text(rows)
    assert files == {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}

    live.train(recipe())
    assert_refused(submit(), "has finished training already")
    assert_accepted(submit(train__steps=5), "Resume from step 3 of 5")
    Path("run/verification.json").unlink()
    assert_accepted(submit(), "only verifies")


@pytest.mark.slow
def test_large_data_is_checked_in_a_sample(saved, tmp_path, monkeypatch):
    data = tiny.write_jsonl(Path("data.jsonl"), tiny.token_rows([5, 60, 17] * 300))
    recipe = live.recipe(saved("llama"), data, output="run", train__batch_tokens=200)
    live.train_until(recipe, 1)
    steps = RunInfo.of(Run("run")).steps
    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(sampling, "SMALL_BYTES", 0)
    monkeypatch.setattr(sampling, "_WINDOW_BYTES", 2000)
    monkeypatch.setattr(sampling, "_WINDOWS", 2)
    monkeypatch.setattr(submit_command, "_LONG_TOKENISING_SECONDS", 0)
    words = [as_file(recipe), "--dry-run", *ONE_H100]
    assert_accepted(submitting.submit(*words), "Sample", f"Resume from step 1 of {steps}", "tokenises the data")
    assert "With --prepare" not in submitting.submit(*words, "--prepare").stderr
    assert_refused(submitting.submit(*words, "--seed", 5), "seed: 0 there, 5 here")
    monkeypatch.setattr(unhashed, "QUICK_BYTES", 10)
    assert_accepted(submitting.submit(*words), "Not checked: whether the data and the model's files are still")
    data.write_text('{"input_ids": "none"}\n' * 300)
    assert_refused(submitting.submit(*words), "input_ids")

    tiny.write_jsonl(data, tiny.sums(300))
    scored = ["--data.validation", 0.3, "--evaluate.metrics", "exact_match"]
    assert_accepted(dry_run(saved("llama"), data, "--output", "other", *scored), "Sample")


def test_a_model_on_the_hub_is_checked_without_its_weights(sharded, chats, tmp_path, monkeypatch):
    words = ["someone/model", chats, *ONE_H100, *MODULE, "--output", "run"]
    with hub_server.running(monkeypatch, tmp_path / "home") as hub:
        hub.repos["someone/model"] = hub_server.Repo(files={path.name: path.read_bytes() for path in sharded.iterdir()})
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert_refused(dry_run(*words), "the cache lacks its config.json")
        assert_accepted(dry_run(*words, "--env.HF_HOME=/local/${SLURM_JOB_ID}"), "The job has another cache")

        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        assert_accepted(dry_run(*words), "someone/model, which are not downloaded yet", "With --prepare")
        assert not [path for _, path, _ in hub.requests if path.endswith(".safetensors")]

        huggingface_hub.hf_hub_download("someone/model", "model.safetensors.index.json")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert_refused(dry_run(*words), "the cache lacks model-00001")


@pytest.mark.parametrize("how", [["--env.HF_HUB_OFFLINE=1"], ["--slurm.setup", "export HF_HUB_OFFLINE=1"]])
@pytest.mark.cases(usual=["how0"], slow=["how1"])
def test_the_check_has_the_job_s_variables(tokens, tmp_path, monkeypatch, how):
    with hub_server.running(monkeypatch, tmp_path / "home") as hub:
        monkeypatch.setattr(live, "environment", lambda: os.environ)
        words = ["--model.name", "someone/model", "--data.train", tokens, "--output", "run", *how]
        done = live.command("submit", "--dry-run", *words)
    assert (done.returncode, done.stdout, hub.requests) == (2, "", [])
    assert "HF_HUB_OFFLINE is set, and the cache lacks its config.json" in done.stderr


@pytest.mark.parametrize(
    ("line", "seconds", "cause"),
    [("exit 0", 60, "crashed"), ("kill -9 $$", 60, "limit on memory"), ("exec sleep 600", 0.05, "took more than")],
)
def test_a_check_that_does_not_finish_is_no_pass(tokens, monkeypatch, capsys, line, seconds, cause):
    Path("python").write_text(f"#!/bin/sh\n{line}\n")
    Path("python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(Path("python").absolute()))
    monkeypatch.setattr(planner, "PLANNING_SECONDS", seconds)
    words = ["submit", "--dry-run", "--model.name", "m", "--data.train", tokens]
    assert live.invoke(*words) == (1, "")
    assert cause in capsys.readouterr().err
    assert live.invoke(*words, "--force")[0] == 0
    assert "So the job is unchecked" in capsys.readouterr().err


def test_large_data_is_hashed_for_the_folder_s_name_only_after_the_checks(tokens, monkeypatch):
    usual = dry_run("m", tokens, findings=Findings())
    monkeypatch.setattr(unhashed, "QUICK_BYTES", 10)
    large = dry_run("m", tokens, findings=Findings())
    assert large.stdout == usual.stdout
    assert ("Set output" in large.stderr, "Set output" in usual.stderr) == (True, False)
    assert "Set output" not in dry_run("m", tokens, findings=Findings(error="No.")).stderr


@pytest.fixture(scope="module")
def llama_70b(tmp_path_factory):
    """Return a folder with the config of Llama 3 70B, and with sparse weight files that take no room."""
    folder = tmp_path_factory.mktemp("llama-70b")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    config = LlamaConfig(vocab_size=128_256, num_key_value_heads=8, max_position_embeddings=8192, **sizes)
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors = list(AutoModelForCausalLM.from_config(config).state_dict().items())
    weight_map = {}
    for first in range(0, len(tensors), 9):
        header, end = {}, 0
        for name, tensor in tensors[first : first + 9]:
            start, end = end, end + 2 * math.prod(tensor.shape)
            header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
            weight_map[name] = f"model-{first}.safetensors"
        text = json.dumps(header).encode()
        with (folder / f"model-{first}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    yield folder
    shutil.rmtree(folder)


@pytest.mark.cases(usual=[], slow=["as-it-is"])
@pytest.mark.parametrize("case", ["as-it-is", "replicas", "auto", "small-nodes", "short-limit"])
def test_a_70b_job_on_four_nodes_of_eight_h100s(llama_70b, monkeypatch, case):
    skip_unless_supported(2)
    memory = 256_000 if case == "small-nodes" else 2_000_000
    submitting.pretend(monkeypatch, [f"112|{memory}|gpu:h100:8(S:0-1)|(null)"] * 4, "MaxTime=04:00:00")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**15, free=10**14))
    data = tiny.write_jsonl(Path("data.jsonl"), tiny.token_rows([4096] * 8))
    slurm = {"nodes": 4, "gpus_per_node": 8, "time": "6" if case == "short-limit" else "4:00:00"}
    slurm["container"] = {"image": "ubuntu:24.04"}
    words = ["--slurm", json.dumps(slurm), "--output", "run", "--env.HF_HUB_OFFLINE=1", "--train.steps", 5000]
    words += {"replicas": ["--parallel.replicas", 4], "auto": ["--parallel", "auto"]}.get(case, [])
    words += ["--train.offload_optimizer", "false"] if case == "replicas" else []
    done = dry_run(llama_70b, data, *words)
    if case == "replicas":
        assert_refused(done, "Add --parallel auto")
    elif case == "small-nodes":
        assert_refused(done, "of host memory, but the partition can give 250 GiB", can_be_forced=True)
    elif case == "short-limit":
        assert_refused(done, "too short to make progress", can_be_forced=True)
    else:
        assert_accepted(done, "32 x h100")
        assert "Not checked" not in done.stderr
        (asked,) = memory_of(done.stdout)
        assert 4 * 70e9 < int(asked.removeprefix("--mem=").removesuffix("G")) * 2**30 < 8 * 70e9
