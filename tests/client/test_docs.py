"""The examples in docs/client.md, in order, against one loopback server."""

from tests.client.servers import refusal, reply, script
from tests.support.manual import examples


def test_the_examples_run(serve, capsys):
    api = serve(lambda request: routes[request.path](request))
    job = reply(200, {"assembly_ssl_url": f"{api.url}/assemblies/1"})
    routes = {
        "/connect/token": script(reply(200, {"access_token": "t0ken", "expires_in": 3600})),
        "/api/v1/evidence/7": script(reply()),
        "/assemblies": script(refusal(), job),
        "/assemblies/1": script(reply(200, {"error": "ASSEMBLY_EXPIRED"})),
        "/assemblies/1/replay": script(job),
    }
    blocks = examples("docs/client.md", "python", {"https://api.example": api.url, "https://id.example": api.url})
    names = {"secret": "s3cret", "params": {"steps": "[]"}}
    exec("\n".join(blocks), names)
    names["session"].close()

    assert list(dict.fromkeys(request.path for request in api.seen)) == list(routes)
    assert api.seen[1].headers["Authorization"] == "Bearer t0ken"
    assert capsys.readouterr().out.startswith("refused ")
