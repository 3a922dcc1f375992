import random
import subprocess
import sys

import pytest

from caudal import Limit, Limiter, Policy, PolicyError
from caudal.policy.patterns import parse_pattern
from caudal.policy.units import parse_duration, parse_rate

LIMIT = '[limits.a]\nrate = "5/minute"\nper = "ip"\n'
JOB = '[jobs.j]\nrunning = 1\nper = []\nphases = [{ name = "run", within = "1h" }]\n'


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("600/minute", "600/1m"),
        ("600 per minute", "600/1m"),
        ("  600  PER\tMinute ", "600/1m"),
        ("100/10s", "100/10s"),
        ("10 per 5 minutes", "10/5m"),
        ("1_000_000 / month", "1000000/1mo"),
        ("5/250ms", "5/250ms"),
        ("2/week", "2/7d"),
    ],
)
def test_rates_as_people_write_them(text, rate):
    assert str(parse_rate(text)) == rate


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        (
            '[limits.evidence]\nrate = "60/mintue"\nper = "ip"',
            'limits.evidence.rate: "60/mintue" has no known period. Write it like "60/minute" or "100/10s".',
        ),
        (LIMIT.replace("5/minute", "5/1M"), "could be minutes or months"),
        (LIMIT.replace("5/minute", "5/0s"), "needs a period between"),
        (LIMIT.replace('"5/minute"', "5"), "limits.a.rate: 5 must be text"),
        (LIMIT + "mach = []", 'limits.a.mach: is not a known key. Did you mean "match"?'),
        ("limit = 1", 'Did you mean "limits"?'),
        ("limits = 1", "limits: 1 is not a table"),
        ('[limits.a]\nrate = "5/s"', "limits.a.per: is missing"),
        (LIMIT.replace('"ip"', '"cost"'), "cannot name a dimension"),
        (LIMIT.replace('"ip"', '["ip", "IP"]'), '"ip" is named twice'),
        (LIMIT + LIMIT, "is not valid TOML"),
        (LIMIT + LIMIT.replace(".a", ".A"), 'is also written as "a"'),
        (LIMIT.replace(".a", ".ban"), "Caudal uses itself"),
        (LIMIT.replace(".a", '."a\\"b"'), "is not a name"),
        (LIMIT + JOB.replace(".j", ".a"), "same name as [limits.a]"),
        (LIMIT + 'algorithm = "sliding"', 'Did you mean "sliding-window"?'),
        (LIMIT + "burst = 9", 'needs algorithm = "token-bucket"'),
        (LIMIT + "cost = 6", "more than the limit ever holds"),
        (LIMIT + "concurrent = 6", "does not go with concurrent"),
        (LIMIT + 'shadow = "yes"', "must be true or false"),
        (LIMIT + 'match = ["api/**"]', "is not a pattern"),
        (LIMIT + 'match = ["/api*"]', 'has the segment "api*"'),
        (LIMIT + 'match = ["/users/<id>"]', 'has the segment "<id>"'),
        (LIMIT + 'match = ["/**/x"]', "must be the last segment"),
        (LIMIT + 'match = ["PSOT /x"]', "has no known method"),
        (LIMIT + "[plans.gold]\nb = 5", 'plans.gold.b: "b" is not a known limit or job'),
        (JOB + '[plans.gold]\nj = { within = { walk = "1h" } }', "not a known phase"),
        (JOB + 'charges = ["nope"]', "not a known rate limit"),
        ("[jobs.j]\nrunning = 1\nper = []", "jobs.j.phases: is missing"),
        ('trusted_proxies = ["proxy"]', "is not an address or network"),
        ('store_timeout = "fast"', "is not a duration"),
        ('cors_origins = ["https://a.example/x"]', "is not an origin"),
        ('[identity]\nclient = { header = "X-Id" }', "believed only from trusted_proxies"),
        ('[identity]\nclient = { jwt_claim = "sub" }', "exactly one of jwks_url and secret_env"),
        ('[identity]\nclient = { jwt_claim = "sub", jwks_url = "http://id.example" }', "must be an https URL"),
        ('[identity]\nc = { jwt_claim = "c", secret_env = "S", algorithms = ["none"] }', "not a known algorithm"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * (1 << 21), "over 1 MiB"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_mistake_gives_the_file_the_key_the_value_and_the_fix(tmp_path, toml, message):
    (path := tmp_path / "caudal.toml").write_text(toml)
    with pytest.raises(PolicyError) as error:
        Policy.load(path)
    assert str(error.value).startswith(f"{path}: ")
    assert message in str(error.value)


@pytest.mark.parametrize(
    "toml", ['store = "rediz://:hunter2@host"', '[identity]\nc = { jwt_claim = "c", secret_env = "hunter2!" }']
)
def test_a_mistake_never_shows_a_secret(toml):
    with pytest.raises(PolicyError) as error:
        Limiter(Policy.parse(toml))
    assert "hunter2" not in str(error.value)


def test_a_file_as_windows_saves_it_means_the_same(tmp_path):
    typed = '\ufeff\r\n[Limits.a]\r\n\r\n  RATE=" 5 Per Minute"\r\nPer = ["IP"]\r\nAlgorithm = "Fixed-Window"'
    (tmp_path / "caudal.toml").write_bytes(typed.encode())
    assert Policy.load(tmp_path / "caudal.toml").limits == Policy.parse(LIMIT).limits
    (tmp_path / "caudal.toml").write_bytes(LIMIT.encode("utf-16"))
    with pytest.raises(PolicyError, match="Save it as UTF-8"):
        Policy.load(tmp_path / "caudal.toml")


def test_a_policy_in_code_is_the_same_and_is_checked_the_same():
    assert Policy(limits={"a": Limit(rate="5/minute", per="ip")}).limits == Policy.parse(LIMIT).limits
    with pytest.raises(PolicyError, match=r"limits\.a\.rate"):
        Policy(limits={"a": Limit(rate="5/mintue", per="ip")})


def test_the_store_is_beside_the_policy_unless_the_environment_or_the_call_says(tmp_path, monkeypatch):
    (path := tmp_path / "caudal.toml").write_text(LIMIT)
    Limiter(path).close()
    monkeypatch.setenv("CAUDAL_STORE", str(tmp_path / "from-env"))
    Limiter(path).close()
    Limiter(path, store=tmp_path / "from-call").close()
    assert {file.parts[-3] for file in tmp_path.glob("*/*/records.mdb")} == {".caudal", "from-env", "from-call"}


@pytest.mark.parametrize("parse", [parse_rate, parse_duration, parse_pattern])
def test_fuzzed_text_is_parsed_or_refused_cleanly(parse):
    chance, parsed = random.Random(7), 0
    pieces = [*"0159/*{}%._- \t\0smhdM\u0663\u017f", "per", "**", "GET ", "month", "9" * 30, "5/", "/a", "1s"]
    for _ in range(20_000):
        try:
            parse("".join(chance.choices(pieces, k=chance.randint(0, 5))))
            parsed += 1
        except ValueError as error:
            assert str(error).endswith((".", "?"))
    assert parsed > 10


def test_importing_caudal_loads_no_framework_redis_or_cli_library():
    code = "import sys; from caudal import Limiter, asgi, wsgi; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "lmdb" in loaded
    assert not loaded & {"redis", "click", "rich", "starlette", "flask", "django", "uvicorn", "jwt"}


@pytest.mark.parametrize("value", ["true", '["redis://:hunter2@localhost"]'])
def test_a_store_that_is_not_text_fails_without_showing_it(value):
    with pytest.raises(PolicyError, match="store: must be") as raised:
        Policy.parse(f"store = {value}")
    assert "hunter2" not in str(raised.value)
