"""Web pages of other sites, and the key's sources. Every server here is this file's own, reached over loopback."""

import shlex
import threading
from contextlib import contextmanager
from unittest.mock import patch

import httpx
import pytest
import uvicorn

from tests.support.server import eventually, refusal
from vltrain import run_server

ASK = b'{"prompt": "Hi", "max_tokens": 1}'
SITE, KEY = "https://app.example", {"Authorization": "Bearer secret"}


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    for name in ("VLTRAIN_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@contextmanager
def started(model, flags=""):
    """The command itself, on a thread. Gives a client, or the exit status if it refuses to start."""
    servers, ended, run = [], [], uvicorn.Server.run

    def command():
        with pytest.raises(SystemExit) as ending:
            run_server()
        ended.append(ending.value.code)

    def noting(server, sockets):
        servers.append((server, sockets[0].getsockname()))
        run(server, sockets)

    words = ["server.py", str(model), "--port=0", "--kv-cache-tokens=64", "--max-model-len=64", *shlex.split(flags)]
    with patch("sys.argv", words), patch("signal.signal"), patch.object(uvicorn.Server, "run", noting):
        (thread := threading.Thread(target=command)).start()
        eventually(lambda: servers or not thread.is_alive())
    if not servers:
        yield ended[0]
        return
    ((server, (host, port, *_)),) = servers
    try:
        with httpx.Client(base_url=f"http://{'[::1]' if ':' in host else '127.0.0.1'}:{port}", trust_env=False) as http:
            yield http
    finally:
        server.should_exit = True
        thread.join()


def ask(http, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return http.post("/v1/completions", content=ASK, headers={"Content-Type": "text/plain", **headers})


@pytest.fixture(scope="module")
def plain(tiny):
    with started(tiny("llama"), "--enable-runtime-updates") as http:
        yield http


@pytest.mark.parametrize("origin", [SITE, "null", "", "http://127.0.0.1:1", "http://127.0.0.1.example"])
def test_another_site_s_page_is_refused_on_every_route(plain, tiny, origin):
    assert "--allowed-origins" in refusal(ask(plain, Origin=origin, Sec_Fetch_Site="same-site"), 403)
    body = f'{{"model_path": "{tiny("llama")}"}}'
    for path, methods in plain.get("/openapi.json").json()["paths"].items():
        for method in (*methods, "OPTIONS"):
            refusal(plain.request(method, path, content=body, headers={"Origin": origin}), 403)


@pytest.mark.parametrize(
    "host", ["app.example", "localhost.example:80", "127.0.0.1.example", "a@localhost", "notlocalhost", "192.0.2.1"]
)
def test_a_foreign_host_is_refused_on_loopback(plain, host):
    claims = {"Origin": f"http://{host}", "Sec_Fetch_Site": "same-origin", "X_Forwarded_Host": "localhost"}
    assert "Host" in refusal(ask(plain, Host=host, **claims), 403)
    refusal(plain.get("/v1/models", headers={"Host": host}), 403)


@pytest.mark.parametrize(
    "host", ["127.0.0.1:9000", "LocalHost", "localhost.:1", "a.localhost:2", "[::1]:3", "0.0.0.0:4"]
)
def test_programs_tunnels_and_the_chat_page_get_in(plain, host):
    assert ask(plain, Host=host).status_code == ask(plain, Host=host, Origin=f"http://{host}").status_code == 200


def test_the_chat_page_behind_a_proxy_that_rewrites_the_host(plain):
    assert ask(plain, Origin=SITE, Sec_Fetch_Site="same-origin").status_code == 200


def test_named_sites_get_in_with_a_preflight(tiny):
    flags = f"""--api-key secret --allowed-origins '["{SITE.upper()}:443/"]' http://a.example:81,http://b.example"""
    with started(tiny("llama"), flags) as http:
        wish = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-own"}
        for origin in (SITE, "http://a.example:81", "http://b.example"):
            preflight = http.options("/v1/completions", headers={"Origin": origin, **wish})
            assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,x-own"
            replies = [preflight, ask(http, Origin=origin, **KEY), ask(http, Origin=origin)]
            assert [reply.status_code for reply in replies] == [200, 200, 401]
            assert {reply.headers["Access-Control-Allow-Origin"] for reply in replies} == {origin}
        for origin in ("http://app.example", "http://a.example", f"{SITE}.net"):
            refusal(ask(http, Origin=origin, **KEY), 403)
        assert ask(http, Host="app.example", **KEY).status_code == 200  # as a proxy passes it on
        refusal(ask(http, Host="c.example", **KEY), 403)


def test_all_sites_may_be_let_in(tiny):
    with started(tiny("llama"), """--allowed-origins '["*"]'""") as http:
        assert ask(http, Origin=SITE).headers["Access-Control-Allow-Origin"] == "*"


def test_ipv6_s_loopback(tiny):
    with started(tiny("llama"), "--host ::1") as http:
        if http == 2:
            pytest.skip("needs IPv6")
        assert ask(http, Origin=str(http.base_url).rstrip("/")).status_code == 200
        refusal(ask(http, Host="app.example"), 403)


def test_a_server_for_other_hosts_has_any_name(tiny):
    with started(tiny("llama"), "--host 0.0.0.0 --api-key secret") as http:
        assert http.get("/health", headers={"Host": "model.default.svc"}).status_code == 200
        assert ask(http, Host="gpu:8000", Origin="http://gpu:8000", **KEY).status_code == 200
        refusal(ask(http, Host="gpu:8000", Origin=SITE, **KEY), 403)


@pytest.mark.parametrize("origins", ["app.example", f"{SITE}/page", "https://*.example", "null", "[1]", "[", ""])
def test_what_is_no_origin_is_refused(tiny, capsys, origins):
    with started(tiny("llama"), f"--allowed-origins '{origins}'") as status:
        assert status == 2
    assert "error: --allowed-origins" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variables", "flags", "source"),
    [
        ({"VLTRAIN_API_KEY": ""}, "", "VLTRAIN_API_KEY"),
        ({"VLTRAIN_API_KEY": " \n", "VLLM_API_KEY": "other"}, "", "VLTRAIN_API_KEY"),
        ({"VLLM_API_KEY": ""}, "", "VLLM_API_KEY"),
        ({"VLTRAIN_API_KEY": "other"}, "--api-key ' '", "--api-key"),
    ],
)
def test_an_empty_key_is_refused(tiny, monkeypatch, capsys, variables, flags, source):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with started(tiny("llama"), flags) as status:
        assert status == 2
    assert f"{source} is empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variables", "flags"),
    [
        ({"VLLM_API_KEY": "secret\n"}, ""),
        ({"VLTRAIN_API_KEY": "secret", "VLLM_API_KEY": "other"}, ""),
        ({"VLTRAIN_API_KEY": "other"}, "--api-key secret"),
    ],
)
def test_the_first_key_that_is_set_is_the_key(tiny, monkeypatch, variables, flags):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with started(tiny("llama"), flags) as http:
        replies = [ask(http), ask(http, Authorization="Bearer other"), ask(http, **KEY), http.get("/openapi.json")]
        assert [reply.status_code for reply in replies] == [401, 401, 200, 401]


@pytest.mark.full
def test_in_a_browser(tiny, plain, browser):
    """A reply of the plain server stands in for another site's page."""
    site, post = str(plain.base_url).rstrip("/"), "([url, options]) => fetch(url, options).then(reply => reply.status)"
    simple = {"method": "POST", "body": ASK.decode(), "mode": "no-cors"}
    keyed = {**simple, "mode": "cors", "headers": {**KEY, "Content-Type": "application/json"}}
    with browser.new_page() as page:
        page.goto(f"{site}/v1/models")
        with started(tiny("llama")) as http:
            page.evaluate(post, [f"{http.base_url}/v1/completions", simple])
            assert 'vllm:prompt_tokens_total{model_name="' in (text := http.get("/metrics").text)
            assert "vllm:request_success_total{" not in text
        with started(tiny("llama"), f"--api-key secret --allowed-origins {site}") as http:
            assert page.evaluate(post, [f"{http.base_url}/v1/completions", keyed]) == 200
