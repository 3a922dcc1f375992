"""The package as a user gets it: built, installed with only its own dependencies, and run elsewhere."""

import subprocess
import sys

import pytest

APP = """
import caudal

def hello(environ, start_response):
    start_response("200 OK", [])
    return [b"hello"]

app = caudal.wsgi.RateLimitMiddleware(hello, limiter=caudal.Limiter("caudal.toml"))
for _ in range(3):
    app({"REQUEST_METHOD": "GET", "PATH_INFO": "/"}, lambda status, *_: print(status))
print(caudal.__file__)
"""


def run(*command, cwd=None, status=0):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert bool(result.returncode) == bool(status), result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_protects_an_app(source, tmp_path, pytestconfig):
    root, tools = pytestconfig.rootpath, tmp_path / "venv" / "bin"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, root)
        package = next(tmp_path.glob("*.whl"))
    else:
        package = f"git+{root.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", tools.parent)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        tools / "python",
        "install",
        "--no-compile",
        "-c",
        root / "constraints.txt",
        package,
    )

    run(tools / "caudal", "init", cwd=tmp_path)
    run(tools / "caudal", "check", cwd=tmp_path)
    (tmp_path / "caudal.toml").write_text('[limits.a]\nrate = "2/10 years"\nper = "ip"\nmatch = "/**"')
    *statuses, location = run(tools / "python", "-c", APP, cwd=tmp_path).splitlines()

    assert statuses == ["200 OK", "200 OK", "429 Too Many Requests"]
    assert location.startswith(str(tmp_path))
    assert "caudal[server]" in run(tools / "caudal", "serve", "--decide", cwd=tmp_path, status=1)
    redis = "import caudal; caudal.Limiter(store='redis://127.0.0.1:1')"
    assert "caudal[redis]" in run(tools / "python", "-c", redis, cwd=tmp_path, status=1)
