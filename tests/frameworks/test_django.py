import pytest
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponse, StreamingHttpResponse
from django.test import Client
from django.views import View

from caudal import CallError, asgi, wsgi
from caudal.django import get_limiter, limit
from tests.frameworks import django_project
from tests.frameworks.django_project import BY_HEADER, CAUDAL, User, application, configure
from tests.support.processes import wait_until

SESSIONS = "django.contrib.sessions.middleware.SessionMiddleware"
AUTHENTICATION = "django.contrib.auth.middleware.AuthenticationMiddleware"
NAMED = '[limits.search]\nrate = "2/minute"\nper = "user"\n'
MATCHED = f'{NAMED}match = ["/**"]\n'

sync_and_async = pytest.mark.parametrize("is_async", [False, True], ids=["wsgi", "asgi"])


def ok(request):
    return HttpResponse()


async def ok_async(request):
    return HttpResponse()


def statuses(client, path="/", **headers):
    return [client.get(path, headers=headers).status_code for _ in range(3)]


def session_of(name):
    browser = Client()
    browser.force_login(User.objects.get(username=name))
    return f"sessionid={browser.cookies['sessionid'].value}"


def assert_counted_by_session(client, limiter):
    assert statuses(client, cookie=session_of("ann")) == statuses(client) == [200, 200, 429]
    assert limiter.usage(user=User.objects.get(username="ann").pk)["search"].used == 2


@sync_and_async
def test_a_limit_that_matches_counts_by_the_logged_in_user(limiter_for, serve, is_async):
    configure(limiter := limiter_for(MATCHED), [SESSIONS, AUTHENTICATION, CAUDAL])
    assert_counted_by_session(serve(application({"/": ok}, is_async)), limiter)


@sync_and_async
@pytest.mark.parametrize("view", [ok, ok_async])
def test_the_decorator_works_wherever_the_middleware_is(limiter_for, serve, is_async, view):
    configure(limiter := limiter_for(NAMED), [CAUDAL, SESSIONS, AUTHENTICATION])
    assert_counted_by_session(serve(application({"/": limit("search")(view)}, is_async)), limiter)


def test_middleware_that_needs_the_user_too_early_fails_at_start_up(limiter_for):
    configure(limiter_for(MATCHED), [CAUDAL, SESSIONS, AUTHENTICATION])
    with pytest.raises(ImproperlyConfigured, match=r"Move .* below it"):
        application({"/": ok})


def test_a_decorator_without_the_middleware_fails_at_start_up(limiter_for):
    configure(limiter_for(NAMED), [SESSIONS])
    with pytest.raises(ImproperlyConfigured, match="in MIDDLEWARE"):
        limit("search")


def test_a_mistake_in_a_views_module_shows_before_the_first_request(limiter_for, tmp_path, monkeypatch):
    (tmp_path / "misspelt_urls.py").write_text("from caudal.django import limit\nlimit('serach')")
    monkeypatch.syspath_prepend(tmp_path)
    configure(limiter_for(NAMED))
    settings.ROOT_URLCONF = "misspelt_urls"
    with pytest.raises(CallError, match="serach"):
        django_project.WSGIHandler()


@sync_and_async
def test_listed_twice_and_wrapped_it_charges_once(limiter_for, serve, is_async):
    configure(limiter := limiter_for(MATCHED.replace('"user"', '"ip"')), [CAUDAL, CAUDAL])
    app = application({"/": limit("search")(ok)}, is_async)
    assert statuses(serve(app)) == [200, 200, 429]
    limiter.reset("search", ip="127.0.0.1")
    assert statuses(serve((asgi if is_async else wsgi).RateLimitMiddleware(app, limiter))) == [200, 200, 429]


@sync_and_async
def test_a_path_need_not_be_ascii(limiter_for, serve, is_async):
    configure(limiter_for(f'{NAMED}match = ["/búsqueda/東京"]'))
    client = serve(application({"/búsqueda/東京": ok}, is_async))
    assert statuses(client, "/búsqueda/東京") == [200, 200, 429]


def test_a_method_can_name_its_own_caller(limiter_for, serve):
    configure(limiter_for(NAMED))

    class Search(View):
        @limit("search", user=lambda request: request.GET["team"])
        async def get(self, request):
            return HttpResponse()

    client = serve(application({"/": Search.as_view()}, asgi=True))
    assert statuses(client, "/?team=a") == statuses(client, "/?team=b") == [200, 200, 429]


def replace_the_response(get_response):
    return lambda request: get_response(request) and HttpResponse("replaced")


def test_a_stream_that_is_never_sent_frees_its_slot(limiter_for):
    limiter = limiter_for('[limits.exports]\nconcurrent = 1\nper = "ip"\nmatch = ["/"]')
    configure(limiter, [f"{__name__}.replace_the_response", CAUDAL])
    django_project.route({"/": lambda request: StreamingHttpResponse([b"never sent"])})
    response = Client().get("/")
    assert response.content == b"replaced"
    wait_until(lambda: limiter.usage(ip="127.0.0.1")["exports"].used == 0, 10, "the slot")


def apologize(error, context):
    return HttpResponse("Sorry", status=500)


def test_a_refusal_gets_past_a_drf_handler_that_catches_everything(limiter_for, serve):
    from rest_framework.views import APIView

    from caudal.django.drf import throttle

    configure(limiter_for(NAMED), [BY_HEADER, CAUDAL])

    class Search(APIView):
        throttle_classes = (throttle("search"),)
        get = staticmethod(ok)

        def get_exception_handler(self):
            return apologize

    assert statuses(serve(application({"/": Search.as_view()}))) == [200, 200, 429]


def test_the_limiter_may_be_a_dotted_path(limiter_for, monkeypatch):
    monkeypatch.setattr(django_project, "limiter", limiter_for(NAMED), raising=False)
    configure("tests.frameworks.django_project.limiter")
    assert get_limiter() is django_project.limiter
