"""No secret is stored or shown. Every token here is made up, and is put together from parts."""

import socket
from pathlib import Path

import pytest

from tests.automodel import recipes as automodel
from tests.support import live
from truetune import BadInput, Run
from truetune.recipe import read, syntax

BODY = "aB3dE5fG7hJ9kL1mN2pQ4rS6tU8vW0xYz1Cd"
HEX = "0123456789abcdef" * 2 + "01234567"
HUB = "hf" + "_" + "abcdefghijklmnopqrstuvwxyzABCDEFGH"
TOKENS = {
    "hub": HUB,
    "OpenAI": "sk" + "-proj-" + BODY,
    "Anthropic": "sk" + "-ant-api03-" + BODY,
    "GitHub": "ghp" + "_" + BODY,
    "GitHub, fine-grained": "github" + "_pat_" + BODY,
    "GitLab": "glpat" + "-" + "abcde-fghij_klmno-pq",
    "AWS": "AKIA" + "ABCDEFGHIJKLMNOP",
    "Slack": "xoxb" + "-1234567890-1234567890-" + "abcdefghijklmnop",
    "JWT": ".".join(["eyJ" + "hbGciOiJub25lIn0", "eyJ" + "zdWIiOiJ4In0", "c2ln"]),
    "private key": "-----BEGIN " + "RSA PRIVATE KEY-----",
    "URL": "https://me:" + "hunter2" + "@proxy.invalid:3128",
    "URL with a query": "https://host.invalid/?a=b&" + "access_token=" + "hunter2",
}
BASE = {"model": {"name": "m"}, "data": {"train": "d"}}


def refusal(**keys):
    """Return the message with which a recipe with `keys` is refused for containing a secret."""
    with pytest.raises(BadInput, match="looks like a secret") as caught:
        read.from_tree(BASE, keys)
    return str(caught.value)


@pytest.mark.parametrize("token", TOKENS.values(), ids=TOKENS)
def test_a_token_is_known_by_its_form_under_any_name_without_a_network(token, monkeypatch):
    for owner, name in ((socket, "getaddrinfo"), (socket.socket, "connect")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("the network was used"))
    places = [
        {"env.THING": token},
        {"env.THING": "${HOME} " + token},
        {"slurm.setup": f"echo '{token}' > file"},
        {"slurm.directives": f"--comment={token}"},
        {"slurm.srun_options": ["--comment", token]},
        {"trackers.mlflow.uri": token},
    ]
    assert not [keys for keys in places if token[-7:] in refusal(**keys)]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN_2", "hunter2"),
        ("HF_TOKEN_WRITE", "hf" + "_x"),
        ("OPENAI_KEY", "sk" + "-abc"),
        ("GITHUB_PAT", "hunter2"),
        ("WANDB_KEY", HEX),
        ("apiKey", "words"),
        ("DB_PASS", "1234"),
        ("AWS_SECRET_ACCESS_KEY", "/" + BODY),
        ("HTTPS_PROXY", "me:hunter2@proxy.invalid:3128"),
        ("EXTRA_ARGS", "--api-key hunter2"),
        ("THING", BODY),
        ("HF_TOKENS", "hf" + "_x,hf" + "_y"),
        ("SETTINGS", '{"api_key": "hunter2"}'),
        ("DB_PASSWORD", "*hunter2"),
        ("THING", "hf" + "_" + "x" * 20),
        ("THING", "/tmp/" + HUB),
    ],
)
def test_a_secret_is_known_by_its_name_and_value_together(name, value):
    assert value not in refusal(env={name: value})
    assert value not in refusal(slurm={"setup": f"export {name}='{value}'"})


@pytest.mark.parametrize(
    "keys",
    [
        {"slurm.setup": f"wandb login {HEX}"},
        {"slurm.setup": "hf auth login --token hunter2"},
        {"slurm.setup": "curl -H 'Authorization: Bearer hunter2' host.invalid"},
        {"slurm.setup": "curl -u me:hunter2 host.invalid"},
        {"slurm.setup": "export HF_TOKEN=${HF_TOKEN:-" + HUB + "}"},
        {"slurm.directives": "--export=HF_TOKEN=hunter2"},
        {"slurm.srun_options": ["--password", "hunter2"]},
        {"trackers.mlflow.uri": "postgresql://me:hunter2@host.invalid/runs"},
        {"trackers.wandb.entity": HUB},
        {"model.config.token": HUB},
        {"data.train": "https://me:hunter2@host.invalid/a.jsonl"},
    ],
)
def test_secrets_are_found_outside_env(keys):
    message = refusal(**keys)
    assert not [secret for secret in ("hunter2", HUB, HEX) if secret in message]


def test_harmless_values_are_taken():
    variables = {
        "TOKENIZERS_PARALLELISM": "false",
        "MAX_TOKENS": "4096",
        "TOKEN_LIMIT": "4096",
        "EOS_TOKEN": "<|im_end|>",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_TOKEN_PATH": "secrets/token-a1b2c3d4",
        "HF_HOME": "/scratch/hf_cache/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/" + HEX,
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/keys/project-0a1b2c3d4e5f.json",
        "SSH_PRIVATE_KEY": "${HOME}/.ssh/id_ed25519",
        "TMP": "/tmp/job/" + BODY,
        "GIT_SHA": HEX,
        "BUILD": HEX,
        "CACHE_KEY": HEX,
        "TEXT_KEY": "input_ids",
        "WANDB_RUN_ID": BODY,
        "MODEL_CLASS": "Qwen3VLMoeForConditionalGeneration",
        "RUN": "sk-learn-baseline-on-the-2026-data",
        "NCCL_IB_HCA": "=mlx5_0:1,mlx5_1:1",
        "NCCL_IB_PKEY": "0x7fff",
        "CUDA_VISIBLE_DEVICES": "GPU-0a1b2c3d-1111-2222-3333-444455556666",
        "PYTORCH_ALLOC_CONF": "expandable_segments:True,max_split_size_mb:128",
        "HTTPS_PROXY": "http://${PROXY_USER}:${PROXY_PASSWORD}@proxy.invalid:3128",
        "HTTP_PROXY": "http://me:${PROXY_PASSWORD}@proxy.invalid:3128",
        "ALL_PROXY": "socks5://proxy.invalid:1080",
        "NO_PROXY": "localhost,127.0.0.1",
        "REPO": "ssh://git@host.invalid:22/lab/code.git",
        "HF_TOKEN": "${MINE}",
        "AUTHORIZATION": "Bearer ${MINE}",
        "WANDB_PROJECT": "Llama3p1x8BInstructV2Sft2025Q3",
        "TRIAL": "Qwen2p5Coder7BInstructLoRAr16",
        "NUM_PASS": "2",
        "FILE_PAT": "*.jsonl",
        "TOKEN_BUDGET": "1000000000",
        "PROMPT_KEY": "conversations[0]",
        "SIG": "SIGUSR1",
        "CACHE": "/scratch/hf_huggingfacehubcachedir",
        "FORM": "http://host.invalid:8080?mail=me@host.invalid",
    }
    setup = [
        'export HF_TOKEN="$(cat ~/token)" MAX_TOKENS=4096',
        "hf auth login --token $HF_TOKEN",
        "wandb login $WANDB_API_KEY",
        "git clone https://oauth2:$PAT@host.invalid/code.git && git checkout " + HEX,
        'curl -H "Authorization: Bearer $MINE" -u "me:$PASSWORD" host.invalid',
        "sort --key 2 file",
        "ssh -o PasswordAuthentication=no host true",
    ]
    options = ["--container-image=docker://ubuntu:24.04@sha256:" + HEX, "--container-env=HF_TOKEN", "--export=ALL"]
    keys = {"env": variables, "slurm": {"setup": setup, "srun_options": options}, "data.prompt_template": HUB + "{q}"}
    assert read.from_tree(BASE, keys).env == variables


@pytest.mark.parametrize("key", ["output", "model.name", "data.train"])
@pytest.mark.parametrize(
    "name",
    [
        "hf_TinyLlamaChatInstructV1",
        "runs/lora_r8_alpha16_" + HEX,
        "sweep-r8_lr1e-4_20260101T120000123456Z",
        "/models/hf_Meta-Llama-3-8B-InstructQuantizedVersion",
        f"hf_cache-{HEX}/a.parquet",
    ],
)
def test_a_path_that_begins_like_a_token_is_taken(key, name):
    assert name in read.from_tree(BASE, {key: name}).model_dump_json()


OURS = syntax.dump(BASE)
THEIRS = syntax.dump(automodel.LEAST)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        *(
            (f"{OURS}env: {value}", [])
            for value in (
                *("[HF_TOKEN=hunter2]", "HF_TOKEN=hunter2", "hunter2", "[{A: hunter2}]", "{A: [hunter2]}"),
                *("{A:hunter2}", "{A hunter2}", "{A=hunter2}", "{A=hunter2, A=hunter2}", "{A: {hunter2: b}}"),
                *("{A: *hunter2}", "{A: !hunter2 }", "{A: !!int [hunter2]}", "[!!int hunter2]", '{A: "hunter2}'),
                *("{A: &hunter2 , B: &hunter2 }", "{A: @hunter2}", "\n  A: hunter2: b", "{A: !hunter2!b c}"),
            )
        ),
        (f"{OURS}envs: {{A=hunter2}}", []),
        (f"{OURS}HF_TOKEN=hunter2: b", []),
        (f"{OURS}slurm: {{setup: [{{export A: hunter2}}], srun_options: {{a: hunter2}}}}", []),
        (f"{OURS}seed: {HUB}", []),
        (f"{OURS}env: {{{HUB}}}", []),
        *(
            (OURS, words)
            for words in (
                ["--env", "A=hunter2"],
                ["--env=A=hunter2"],
                ["--env", "A", "hunter2"],
                ["--env.A=", "hunter2"],
                ["--env.A hunter2"],
                ["--env.A:hunter2"],
                ["--env.A=hunter2", "--env.A=hunter2b"],
                ["--env", "[A=hunter2]"],
                ["A=hunter2"],
                ["env.A=hunter2"],
                ["--slurm.setup", "export", "hunter2"],
                [HUB],
            )
        ),
        (f"{THEIRS}ci: {{env_vars: [A=hunter2]}}", []),
        (f"{THEIRS}ci: {{env_vars: {{HF_TOKEN: hunter2}}}}", []),
        (f"{THEIRS}ci: {{env_vars: {{HF_TOKEN: '${{UNSET_HERE,hunter2}}'}}}}", []),
        (f"{THEIRS}seed: $MINE", []),
        (f"{THEIRS}mlflow: {{tracking_uri: 'https://me:$MINE@host.invalid'}}", []),
        (THEIRS, ["--model.hf_token", "hunter2"]),
        (THEIRS, ["--ci.env_vars", "A=hunter2"]),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_no_error_shows_a_value(text, words, capsys, monkeypatch):
    monkeypatch.setenv("MINE", "hunter2")
    Path("r.yaml").write_text(text)
    code, output = live.invoke("convert", "r.yaml", *words)
    errors = capsys.readouterr().err
    assert (code, output, "error: " in errors) == (2, "", True)
    assert "hunter2" not in errors and HUB not in errors


@pytest.mark.parametrize("env", ["[A=hunter2]", "{A=hunter2: [b]}", "{A:hunter2}", "{HF_TOKEN: hunter2}"])
def test_a_suite_neither_shows_nor_stores_a_value(env, capsys, tmp_path):
    Path("r.yaml").write_text(OURS)
    Path("suite.yaml").write_text(f"recipes: [{{name: a, recipe: r.yaml, env: {env}}}]")
    code, output = live.invoke("suite", "suite.yaml")
    written = "".join(path.read_text() for path in tmp_path.glob("runs/*/*"))
    assert code != 0
    assert "hunter2" not in output + capsys.readouterr().err + written


def test_what_an_automodel_recipe_does_not_need_is_left_out_of_notes():
    check = {"skypilot.hf_token": "hunter2", "ci.env_vars.A": "private", "peft.dim": 4}
    recipe, notes = automodel.convert(skypilot__hf_token=HUB, ci__checkpoint_robustness=check, is_rehearsal=True)
    assert "peft.dim 4" in notes
    assert not [word for word in ("hunter2", "private", HUB) if word in notes]
    assert HUB not in recipe.model_dump_json()


def test_a_run_that_holds_a_secret_still_opens():
    Path("recipe.yaml").write_text(syntax.dump(BASE | {"env": {"GITHUB_PAT": "hunter2"}}))
    assert Run(Path()).recipe.model.name == "m"
