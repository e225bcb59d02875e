"""What is made to be sent to others holds no secret."""

import shlex
import subprocess
import zipfile

import pytest
from driving import environment, run_suites
from msgspec.structs import replace

from truestep import cli
from truestep.results.storage.history import History
from truestep.results.storage.records import CaseRecord, RunRecord, StoredFinding, TargetRecord, now
from truestep.results.storage.results import write_results
from truestep.results.storage.secrets import Secrets

GIVING = [
    "python t.py --hub_token MADEUP",
    "python t.py --api-key=MADEUP --lr 1",
    "python t.py --password 'MADEUP and MADEUP'",
    """python t.py --password "MADEUP's" x""",
    "HF_TOKEN=MADEUP python t.py",
    "export AWS_SECRET_ACCESS_KEY=MADEUP/x+y; python t.py",
    "env PGPASSWORD=MADEUP,MADEUP python t.py",
    "srun --export=ALL,WANDB_API_KEY=MADEUP,A=1 python t.py",
    "docker run -e HF_TOKEN=MADEUP --env=DB_PASS=MADEUP2 image",
    """bash -c 'ssh node "python t.py --token MADEUP|tee log"'""",
    "python t.py +logger.wandb.apiKey=MADEUP",
    """python t.py --hub '{"repo": "a/b", "token": "MADEUP"}'""",
    """python -c "login(token='MADEUP')" """,
    "python t.py --data https://me:MADEUP@example.invalid/a",
    "python t.py --db postgresql://me:MADE@UP/MADEUP@example.invalid:5432/a",
    "python t.py --repo=https://MADEUP@example.invalid/a.git",
    "python t.py --data 'https://example.invalid/a?sv=1&sig=MADEUP0123456789abc%3D&x=1'",
    "curl -H 'Authorization: Bearer MADEUP' -H 'X-Api-Key: MADEUP2' example.invalid",
    "curl -u me:MADEUP example.invalid",
    "docker login -u me -p MADEUP && wandb login MADEUP0123456789abcdef",
    "python t.py --key MADEUP0123456789abcdef",
    "HF_TOKEN_WRITE=MADEUP SLACK_TOKEN_2=MADEUP2 MY_KEY=MADEUP3 python t.py",
    "python t.py hf_MADEUPaaaaaaaaaaaaaaaaaaaaaaaaaaaa",
]
HARMLESS = [
    "python t.py --tokenizer gpt2 --tokenizer_name=a/b --max_new_tokens 20 --max-tokens=4096",
    "python t.py --eos_token END --pad_token '<pad>' --pad_token_id 0 --token_dropout 0.1",
    "TOKENIZERS_PARALLELISM=false python t.py --use_auth_token --lr 1 --use_auth_token True",
    "python t.py --text_key content --token_file /a/b --forward_pass fused --author me",
    'srun -p test python t.py --hub_token "$HF_TOKEN" ssh://git@host/a http://host:80/a@b',
    "pytest 'loss_match::test_gradients[cpu:eager-gpt-fp32-sgd-per_token]'",
]


@pytest.mark.parametrize("line", GIVING)
@pytest.mark.parametrize("split", [str, shlex.split])
def test_a_secret_in_a_command_is_masked_however_it_is_quoted(line, split):
    secrets, words = Secrets().learn(split(line)), shlex.split(line)
    for text in (line, shlex.join(words), shlex.quote(shlex.join(words)), repr(words)):
        for mask in (secrets.mask, secrets.command):
            assert "MADEUP" not in mask(text)
            assert mask(mask(text)) == mask(text)


@pytest.mark.parametrize("line", HARMLESS)
def test_what_only_sounds_like_a_secret_stays(line):
    secrets = Secrets().learn(line)
    assert secrets.mask(line) == secrets.command(line) == line


def test_a_rerun_command_runs_once_its_variables_are_set():
    words = ["printf", "%s\\n", "HF_TOKEN=a b", "--launcher=env API_KEY=x srun", "--token", "it's"]
    line = Secrets().learn(words).command(shlex.join(words))
    variables = {"HF_TOKEN": "a b", "API_KEY": "x", "TOKEN": "it's"}
    said = subprocess.run(line, shell=True, env=variables, capture_output=True, text=True)
    assert said.stdout.splitlines() == words[2:]
    assert all(f'"${name}"' in line for name in variables)


def test_a_value_is_masked_where_it_recurs_unless_it_is_ordinary(monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "inherited-MADEUP")
    secrets = Secrets().learn(env={"DEBUG": "1", "SITE": "swordfish", "PEM": "line-one\nline-two"})
    log = "DEBUG=1 step 1: 0.1 swordfish\n| line-one\n| line-two inherited-MADEUP inherited-M"
    assert secrets.mask(log) == (
        "DEBUG=<DEBUG> step 1: 0.1 <SITE>\n| <PEM>\n| <PEM> <SOME_TOKEN> <SOME_TOKEN>"
    )


def test_a_record_keeps_its_ids_and_numbers():
    secrets = Secrets().learn(env={"MODEL": "probe"})
    found = StoredFinding("gradient", 1, "probe.weight", error=2.0, hint="probe")
    case = CaseRecord(id="a[probe]", outcome="failed", reason="probe", findings=(found,))
    case.rerun = "cd probe && env MODEL=probe t"
    masked = secrets.masked(case)
    assert (masked.id, masked.reason) == ("a[probe]", "<MODEL>")
    assert masked.rerun == 'cd probe && env MODEL="$MODEL" t'
    assert masked.findings == (
        StoredFinding("gradient", 1, "probe.weight", error=2.0, hint="<MODEL>"),
    )
    target = TargetRecord(name="a", versions={}, options={"api_key": "x", "batch": "4"})
    assert secrets.masked(target).options == {"api_key": "<API_KEY>", "batch": "4"}


def test_a_failure_of_a_target_behind_a_launcher_leaks_nothing(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "from truestep import RunSpec\nfrom truestep.testing import cases\n"
        "@cases(lambda scope: [RunSpec('probe')])\ndef test_it(device, spec):\n"
        "    trace = device.train(spec, 1)\n    print(trace.notes)\n    assert not trace.notes\n"
    )
    (tmp_path / "telling.py").write_text(
        "import os\nfrom truestep_torch.trainer import TorchTrainer as T\n"
        "T.notes = lambda self: ['logged in with ' + os.environ['HF_TOKEN']]\n"
    )
    words = ["--target=cpu:eager", "--target-launcher=env HF_TOKEN=MADEUP", "--junitxml=junit.xml"]
    words += ["--target-option=import=telling", "--truestep-html=page.html", "--showlocals"]
    run = run_suites(tmp_path, *words, paths=["test_mine.py"], env=environment(cold=True))
    assert run.status == 1, run.output
    (case,) = run.cases
    assert 'HF_TOKEN=\'"$HF_TOKEN"' in case["rerun"]
    assert "logged in with <HF_TOKEN>" in case["reason"]
    with zipfile.ZipFile(case["bundle"]) as bundle:
        sent = [bundle.read(name) for name in bundle.namelist()]
    sent += [(tmp_path / name).read_bytes() for name in ("results.json", "page.html", "junit.xml")]
    assert not [text for text in (*sent, run.output.encode()) if b"MADEUP" in text]


def test_a_report_of_older_results_leaks_nothing(tmp_path):
    target = TargetRecord(name="a", versions={}, options={"api_key": "MADEUP_OPTION"})
    case = CaseRecord(id="a::b", target="a", outcome="error", reason="MADEUP_OPTION MADEUP_FLAG")
    case.rerun = "pytest '--target-launcher=env HF_TOKEN=MADEUP_FLAG'"
    run = RunRecord(started=now(), targets=[target], cases=[case])
    write_results(tmp_path / "old.json", run)
    earlier = replace(target, options={"api_key": "MADEUP_EARLIER"})
    History(tmp_path / "history").add(replace(run, targets=[earlier]))
    History(tmp_path / "history").add(run)
    for source in ("old.json", "history"):
        outputs = [f"--{form}={tmp_path}/out.{form}" for form in ("html", "markdown", "junit-xml")]
        assert cli.main(["report", str(tmp_path / source), *outputs]) == 0
        assert not [file for file in tmp_path.glob("out.*") if "MADEUP" in file.read_text()]
