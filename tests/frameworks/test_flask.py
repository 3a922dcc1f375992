from functools import wraps

import pytest
from flask import Blueprint, Flask, g, request
from flask.views import MethodView
from werkzeug.middleware.proxy_fix import ProxyFix

from caudal.flask import RateLimits

POLICY = '[limits.search]\nrate = "2/minute"\nper = "user"\n[limits.pages]\nrate = "10/minute"\nper = "ip"'


@pytest.fixture
def limits(limiter_for):
    return RateLimits(limiter_for(POLICY))


@pytest.fixture
def limit(limits):
    return limits.limit("search", user=lambda: g.get("user"))


@pytest.fixture
def app(limits):
    app = Flask(__name__)
    app.wsgi_app = ProxyFix(app.wsgi_app)
    limits.init_app(app)
    app.before_request(lambda: setattr(g, "user", request.args.get("user")))
    app.register_error_handler(Exception, lambda _: ("Sorry", 500))
    return app


def assert_limited(app):
    client = app.test_client()
    assert [client.get(f"/?user={user}").status_code for user in "aaab"] == [200, 200, 429, 200]


def logged(view):
    return wraps(view)(lambda: view())


@pytest.mark.parametrize(
    "order", ["route limit", "limit route", "limit logged route", "logged limit route", "limit route limit"]
)
@pytest.mark.parametrize("on_blueprint", [False, True])
def test_any_order_of_decorators_works(app, limit, order, on_blueprint):
    def view():
        return "ok"

    blueprint = Blueprint("pages", __name__)
    decorators = {"route": (blueprint if on_blueprint else app).get("/"), "limit": limit, "logged": logged}
    for name in reversed(order.split()):
        view = decorators[name](view)
    app.register_blueprint(blueprint)
    assert_limited(app)


def test_an_async_view(app, limit):
    @app.get("/")
    @limit
    async def view():
        return "ok"

    assert_limited(app)


def test_a_class_based_view(app, limit):
    class Search(MethodView):
        @limit
        def get(self):
            return "ok"

    app.add_url_rule("/", view_func=Search.as_view("search"))
    assert_limited(app)


def test_the_cost_may_depend_on_the_request(app, limits):
    app.get("/")(limits.limit("pages", cost=lambda: request.args.get("n", type=int))(lambda: "ok"))
    assert [app.test_client().get(f"/?n={n}").status_code for n in (7, 4, 3)] == [200, 429, 200]


@pytest.mark.parametrize("routed_first", [False, True])
def test_without_init_app_a_limited_view_is_not_served(limit, caplog, routed_first):
    app = Flask(__name__)
    inner, outer = (app.get("/"), limit) if routed_first else (limit, app.get("/"))
    outer(inner(lambda: "ok"))
    assert app.test_client().get("/").status_code == 500
    assert "Call init_app(app)" in caplog.text
